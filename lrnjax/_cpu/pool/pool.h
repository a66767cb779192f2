#pragma once

#include "job.h"

namespace lrnjax {

// A pooled axis. Every window holds part of x.
struct PoolAxis {
  int64_t inputs, outputs;       // the axis's length in x and in y
  int64_t size, stride, before;  // of the window; `before` is the padding in front
};

// One call of bias, ReLU, LRN and max-pool. The arrays are (groups, images, rows, columns,
// channels), or (groups, images, channels, rows, columns).
struct PoolJob {
  Type type;
  int64_t groups, images, channels;
  PoolAxis rows, columns;
  int64_t before, after;  // LRN's window, each less than `channels`
  bool channels_first, relu, pool_first;
  bool wide_winners;      // int32 rather than uint8
  const void* constants;  // for each group: a, beta, k
  const void* bias;       // for each group: one for each channel; may be null
  const void* x;
  const void* g;
  void* winners;  // for each output, which tap won: written forward, unless null; read backward
  void* pooled;   // with pool_first, LRN's input: likewise
  void* out;      // y or dx
  // The backward plan's sums are the gradients that these ask for: of a, beta and k, then the bias.
  bool constant_grads, bias_grads;
  int threads;
};

LRNJAX_DECLARE_KERNEL(PlanPoolForward, PoolJob)
LRNJAX_DECLARE_KERNEL(PlanPoolBackward, PoolJob)

}  // namespace lrnjax
