// The library's exported symbols: one XLA FFI target, which forwards each call to its entry.
#include <cstring>
#include <map>
#include <string>

#include "entry.h"
#include "huge_pages.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace lrnjax {
namespace {

// Never destroyed, since a call may still be running when the process exits.
std::map<std::string_view, const ffi::Ffi*>& Entries() {
  static auto* entries = new std::map<std::string_view, const ffi::Ffi*>;
  return *entries;
}

bool ProcessorHas(Isa isa) {
#ifdef __x86_64__
  static const bool has_avx2 = [] {
    unsigned eax, ebx, ecx = 0, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
  }();
  static const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (isa != kBaseline) return isa == kAvx512 ? has_avx512 : has_avx2;
#endif
  return isa == kBaseline;
}

std::string_view View(const void* span) {
  const auto* bytes = static_cast<const XLA_FFI_ByteSpan*>(span);
  return {bytes->ptr, bytes->len};
}

// Empty if the call names none.
std::string_view EntryName(const XLA_FFI_Attrs& attrs) {
  for (int64_t i = 0; i < attrs.size; ++i) {
    if (attrs.types[i] == XLA_FFI_AttrType_STRING && View(attrs.names[i]) == "entry") {
      return View(attrs.attrs[i]);
    }
  }
  return {};
}

Input BufferAt(void** buffers, int64_t i) {
  return Input(static_cast<const XLA_FFI_Buffer*>(buffers[i]));
}

XLA_FFI_Error* Call(XLA_FFI_CallFrame* frame) {
  // XLA first asks for the API version, with no call in the frame. Any handler can answer that.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return CallFormat1(frame);
  }
  for (int64_t i = 0; i < frame->rets.size; ++i) {
    const Input result = BufferAt(frame->rets.rets, i);
    AskForHugePages(result.untyped_data(), result.size_bytes());
  }
  const std::string_view name = EntryName(frame->attrs);
  if (name.empty()) return CallFormat1(frame);

  const auto entry = Entries().find(name);
  if (entry == Entries().end()) {
    const std::string message = "lrnjax: this build has no kernel named " + std::string(name) +
                                "; upgrade or reinstall lrnjax";
    return ffi::internal::CreateError(frame->api, {ffi::ErrorCode::kNotFound, message});
  }
  if (frame->args.size == 0 || Size(BufferAt(frame->args.args, 0)) > 0) {
    return entry->second->Call(frame);
  }
  // For an empty x, every result is empty or a sum of no terms.
  for (int64_t i = 0; i < frame->rets.size; ++i) {
    const Input result = BufferAt(frame->rets.rets, i);
    if (Size(result) > 0) std::memset(result.untyped_data(), 0, result.size_bytes());
  }
  return nullptr;
}

}  // namespace

Isa FindIsa(std::string_view name) {
  constexpr std::string_view kNames[] = {"avx512", "avx2", "baseline"};
  constexpr std::string_view kBuilt = LRNJAX_ISAS;
  for (const Isa isa : {kAvx512, kAvx2, kBaseline}) {
    const bool wanted = name == "best" || name == kNames[isa];
    if (wanted && kBuilt.find(kNames[isa]) != kBuilt.npos && ProcessorHas(isa)) return isa;
  }
  return kNoIsa;
}

void Entry::Register(std::string_view name, std::unique_ptr<ffi::Ffi> handler) {
  Entries()[name] = handler.release();
}

}  // namespace lrnjax

#pragma GCC visibility push(default)

extern "C" XLA_FFI_Error* LrnjaxCall(XLA_FFI_CallFrame* frame) { return lrnjax::Call(frame); }

extern "C" bool LrnjaxSupports(const char* isa) { return lrnjax::FindIsa(isa) != lrnjax::kNoIsa; }

#pragma GCC visibility pop
