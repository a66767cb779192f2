// How LRN's work is cut up. A task, which one thread does, is a sequence of runs. Usually the runs
// are consecutive pieces of the array. When a window's neighbours are far apart, the array is seen
// as rows of `stride` elements instead, and the runs are the same few columns of each row.
#pragma once

#include "lanes.h"
#include "lrn/lrn.h"

namespace {

using lrnjax::Axis;
using lrnjax::LrnJob;

// All in elements.
constexpr int64_t kConsecutiveRun = 512;
constexpr int64_t kWidestColumnRun = 2048;
constexpr int64_t kCachedSpan = 1 << 16;  // what a window may span and still be in the cache
constexpr int64_t kSmallestTask = 1 << 15;

// A task is at least this many windows long, since neighbouring tasks repeat each other's edges.
constexpr int64_t kWindowsPerTask = 8;

// How a group is cut into tasks and runs. Run r of a task starts at `begin + r * pitch`.
struct LrnTiling {
  int64_t before = 0, after = 0;  // elements from one to its first and last neighbours
  bool by_columns;
  int64_t width, pitch;   // elements in a run, and between runs
  int64_t runs;           // in a task
  int64_t across;         // tasks that share a row
  int64_t tasks;          // in a group
  int64_t behind, ahead;  // runs whose terms the backward pass needs around the one that it writes
  int64_t ring_size;      // elements that hold those runs: a power of two

  explicit LrnTiling(const LrnJob& job) {
    for (int i = 0; i < job.axis_count; ++i) {
      before += job.axes[i].before * job.axes[i].stride;
      after += job.axes[i].after * job.axes[i].stride;
    }
    by_columns = NeighboursAreFarApart(job);
    by_columns ? CutIntoColumns(job) : CutIntoConsecutiveRuns(job);
    ring_size = kWidestPack;
    while (ring_size < (behind + 1 + ahead) * width) ring_size *= 2;
  }

 private:
  // Whether a window would leave the cache between consecutive runs.
  bool NeighboursAreFarApart(const LrnJob& job) const {
    return job.axis_count == 1 && job.axes[0].stride >= kConsecutiveRun &&
           before + after > kCachedSpan;
  }

  void CutIntoColumns(const LrnJob& job) {
    const Axis& axis = job.axes[0];
    const int64_t slabs = job.elements / axis.period;
    const int64_t parts =
        Max(CeilDiv(axis.stride, kWidestColumnRun), CeilDiv(job.threads, slabs * job.groups));
    width = CeilDiv(CeilDiv(axis.stride, parts), kWidestPack) * kWidestPack;
    pitch = axis.stride;
    runs = axis.period / axis.stride;
    across = CeilDiv(axis.stride, width);
    tasks = slabs * across;
    behind = axis.after;
    ahead = axis.before;
  }

  void CutIntoConsecutiveRuns(const LrnJob& job) {
    const int64_t smallest = Max(kSmallestTask, kWindowsPerTask * (before + after));
    tasks = Min(Max(1, job.elements / smallest), lrnjax::kTasksPerThread * job.threads);
    if (tasks > job.threads) tasks -= tasks % job.threads;
    width = kConsecutiveRun;
    pitch = kConsecutiveRun;
    runs = CeilDiv(job.elements, tasks * kConsecutiveRun);
    across = 1;
    behind = CeilDiv(after, kConsecutiveRun);
    ahead = CeilDiv(before, kConsecutiveRun);
  }
};

}  // namespace
