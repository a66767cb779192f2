// A large result is usually fresh memory, and faulting it in 4 KB at a time takes several times as
// long as a kernel does. Linux gives 2 MB pages to a program that asks, as NumPy does too.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace lrnjax {

inline void AskForHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kLeastBytes = 4 << 20;  // always holds one aligned huge page
  static const bool wanted = [] {
    const char* setting = std::getenv("LRNJAX_HUGE_PAGES");
    return !setting || std::strcmp(setting, "0") != 0;
  }();
  if (!wanted || bytes < kLeastBytes) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + page - 1) & -page;
  const uintptr_t end = (start + bytes) & -page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only a hint, so may fail
#endif
}

}  // namespace lrnjax
