// Running a kernel's tasks on XLA's thread pool, and adding up their partial sums.
#pragma once

#include <functional>
#include <string_view>

#include "buffers.h"
#include "isa.h"
#include "job.h"

namespace lrnjax {

class Runner {
 public:
  // Throws if the build or the processor lacks the instruction set.
  Runner(ffi::ThreadPool pool, std::string_view isa);

  // How many threads an array of this size is worth.
  int Threads(Input x) const;

  // `totals` gets the plan's sums for each group of consecutive tasks. Its size gives the groups.
  template <class Job>
  void Run(const Kernel<Job>& kernel, const Job& job, Output totals = Absent()) {
    const Plan<Job> plan = kernel.copies[isa_](job);
    const auto task = [&](int64_t i, void* scratch, double* sums) {
      plan.run(job, i, scratch, sums);
    };
    RunTasks(task, plan.tasks, job.threads, plan.scratch_bytes, plan.sums, *totals);
  }

 private:
  using TaskFunction = std::function<void(int64_t, void*, double*)>;

  void RunTasks(const TaskFunction& task, int64_t tasks, int threads, int64_t scratch_bytes,
                int64_t sums, Input totals);

  ffi::ThreadPool pool_;
  Isa isa_;
};

}  // namespace lrnjax
