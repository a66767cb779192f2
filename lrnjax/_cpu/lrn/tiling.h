// How LRN's work is cut up. A task, which one thread does, is a sequence of runs: consecutive
// pieces of the array or, if a window's rows would not fit in the cache, the same few columns of
// each row.
#pragma once

#include "lrn/lrn.h"
#include "simd.h"

namespace {

using lrnjax::Axis;
using Job = lrnjax::LrnJob;

constexpr int64_t kRun = 512;         // elements in a run of consecutive pieces
constexpr int64_t kColumns = 2048;    // elements in a run of columns, at most
constexpr int64_t kCached = 1 << 16;  // elements that a window may span and still be in the cache
constexpr int64_t kLeastTask = 1 << 15;  // elements in a task

// How a group is cut into tasks and runs. Run r of a task starts at `begin + r * pitch`.
struct Tiling {
  bool by_columns;
  int64_t width, pitch;           // elements in a run, and between runs
  int64_t runs;                   // in a task
  int64_t across;                 // tasks that share a row
  int64_t tasks;                  // in a group
  int64_t behind, ahead;          // runs whose terms the backward pass needs around its own
  int64_t before = 0, after = 0;  // elements from one to its first and last neighbours
  int64_t ring;                   // elements: a power of two

  explicit Tiling(const Job& job) {
    const Axis& axis = job.axes[0];
    for (int i = 0; i < job.axis_count; ++i) {
      before += job.axes[i].before * job.axes[i].stride;
      after += job.axes[i].after * job.axes[i].stride;
    }
    const int64_t share = job.elements / CeilDiv(job.threads, job.groups);
    // Consecutive pieces also repeat each other's edges, which must be a small part of them.
    by_columns = job.axis_count == 1 && axis.stride >= kRun &&
                 (before + after > kCached || (job.g && 8 * (before + after) > share));
    if (by_columns) {
      const int64_t slabs = job.elements / axis.period;
      across = Max(CeilDiv(axis.stride, kColumns), CeilDiv(job.threads, slabs * job.groups));
      width = CeilDiv(CeilDiv(axis.stride, across), 64) * 64;
      across = CeilDiv(axis.stride, width);
      pitch = axis.stride, runs = axis.period / axis.stride, tasks = slabs * across;
      behind = axis.after, ahead = axis.before;
    } else {
      const int64_t least = Max(kLeastTask, 8 * (before + after));
      tasks = Min(Max(1, job.elements / least), 8 * job.threads);
      if (tasks > job.threads) tasks -= tasks % job.threads;
      width = pitch = kRun, across = 1, runs = CeilDiv(job.elements, tasks * kRun);
      behind = CeilDiv(after, kRun), ahead = CeilDiv(before, kRun);
    }
    for (ring = 64; ring < (behind + 1 + ahead) * width;) ring *= 2;
  }
};

}  // namespace
