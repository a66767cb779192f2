#pragma once

#include "job.h"

namespace lrnjax {

// The arrays of one LRN call. Each is `groups` equal parts, and each part has its own constants.
struct LrnJob {
  Type type;
  int64_t groups;
  int64_t elements;       // in one group
  int axis_count;         // 1 or 2
  Axis axes[2];           // in memory order
  int64_t taps;           // elements in a window
  const void* constants;  // for each group: a, beta, k
  const void* weights;    // for each group, one for each tap in row-major order; null means all 1
  const void* x;
  const void* g;  // null in the forward pass
  void* scale;    // written forward, read backward; may be null
  void* out;      // y or dx
  // With either of these, the plan's sums are the gradients of a, beta and k, then of the weights.
  bool constant_grads, weight_grads;
  int threads;
};

LRNJAX_DECLARE_KERNEL(PlanLrn, LrnJob)

}  // namespace lrnjax
