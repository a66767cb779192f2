// What the FFI entries and the kernels share. A kernel file is compiled once for each instruction
// set, so this header, and each operator's header with its job, may define only plain data.
#pragma once

#include <cstdint>

namespace lrnjax {

enum class Type { kF16, kBF16, kF32, kF64 };

// The order of LRN's constants, and of their gradients.
enum LrnConstant { kA, kBeta, kK, kConstants };

// An axis of a flat array, and the neighbours along it that a window holds.
struct Axis {
  int64_t stride;  // elements between neighbours
  int64_t period;  // elements before the axis starts again: its length times the stride
  int64_t before, after;
};

constexpr int64_t kCacheLine = 64;      // bytes
constexpr int64_t kTasksPerThread = 8;  // enough that a slow thread holds up little

// A job cut into independent tasks. If it has groups, each has as many consecutive tasks.
template <class Job>
struct Plan {
  int64_t tasks;
  int64_t scratch_bytes;  // for each thread, aligned to a cache line
  void (*run)(const Job& job, int64_t task, void* scratch, double* sums);
  int64_t sums = 0;  // partial sums that each task gets, zeroed; they are added in task order
};

// A kernel is a function from a job to its plan, with one copy for each instruction set.
#define LRNJAX_DECLARE_KERNEL(name, Job) \
  namespace avx512 {                     \
  Plan<Job> name(const Job&);            \
  }                                      \
  namespace avx2 {                       \
  Plan<Job> name(const Job&);            \
  }                                      \
  namespace baseline {                   \
  Plan<Job> name(const Job&);            \
  }

}  // namespace lrnjax
