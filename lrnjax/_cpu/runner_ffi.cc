#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#include "runner.h"

namespace lrnjax {
namespace {

constexpr int64_t kLeastPerThread = 1 << 15;  // elements that are worth waking a thread for

void WriteTotals(const std::vector<double>& values, Input totals) {
  if (totals.element_type() == ffi::F64) {
    std::copy(values.begin(), values.end(), static_cast<double*>(Data(totals)));
  } else {
    std::copy(values.begin(), values.end(), static_cast<float*>(Data(totals)));
  }
}

}  // namespace

Runner::Runner(ffi::ThreadPool pool, std::string_view isa) : pool_(pool), isa_(FindIsa(isa)) {
  if (isa_ == kNoIsa) Refuse("this processor or build lacks " + std::string(isa));
}

int Runner::Threads(Input x) const {
  return std::max<int64_t>(1, std::min<int64_t>(pool_.num_threads(), Size(x) / kLeastPerThread));
}

// The calling thread works too, and waits only for tasks that another thread has begun. So a call
// ends even if the pool never gets to it, as when all the pool's threads are in such calls.
void Runner::RunTasks(const TaskFunction& task, int64_t tasks, int threads, int64_t scratch_bytes,
                      int64_t sums, Input totals) {
  // Leave a gap, so that no two tasks' sums share a cache line.
  const int64_t pitch = sums ? sums + kCacheLine / sizeof(double) : 0;
  std::vector<double> partial_sums(tasks * pitch);

  struct Progress {
    std::atomic<int64_t> next{0}, done{0};
  };
  const auto progress = std::make_shared<Progress>();
  // A late thread outlives the call. It then finds no task, and touches only what it has copied.
  const auto work = [=, task = &task, partial_sums = partial_sums.data()] {
    const std::unique_ptr<char[]> memory(new (std::nothrow) char[scratch_bytes + kCacheLine]);
    if (!memory) return;
    const uintptr_t to_alignment = -reinterpret_cast<uintptr_t>(memory.get()) % kCacheLine;
    for (int64_t i = progress->next++; i < tasks; i = progress->next++) {
      (*task)(i, memory.get() + to_alignment, partial_sums + i * pitch);
      ++progress->done;
    }
  };
  for (int64_t i = 1; i < threads && i < tasks; ++i) pool_.Schedule([work] { work(); });
  work();
  const int64_t claimed = progress->next.exchange(tasks);
  while (progress->done < std::min(claimed, tasks)) std::this_thread::yield();
  if (claimed < tasks) throw std::bad_alloc();  // this thread got no scratch

  std::vector<double> values(Size(totals));
  const int64_t groups = sums ? values.size() / sums : 0;
  for (int64_t i = 0; groups && i < tasks; ++i) {
    double* const of_group = values.data() + i / (tasks / groups) * sums;
    for (int64_t j = 0; j < sums; ++j) of_group[j] += partial_sums[i * pitch + j];
  }
  WriteTotals(values, totals);
}

}  // namespace lrnjax
