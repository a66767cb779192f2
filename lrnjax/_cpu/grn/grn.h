#pragma once

#include "job.h"

namespace lrnjax {

// Which passes over an image a task runs. With both, a task is a whole image.
enum class GrnPasses { kSums, kResult, kBoth };

// The arrays of one global response normalization. All but x, g and out have the statistic's type.
struct GrnJob {
  Type type;
  int64_t images, channels, positions;
  bool channels_last;
  int64_t groups;  // of consecutive images with their own gamma and beta
  double epsilon;
  const void* x;
  const void* g;     // null in the forward pass
  const void* mask;  // (images, positions) of 0 or 1, or null
  const void* gamma;
  const void* beta;
  void* norms;           // (images, channels), written forward and read backward
  void* sum_gx;          // (images, channels), written backward
  void* sum_g;           // likewise
  void* boosted_sum_gx;  // likewise, handed from one pass to the next; null with kBoth
  void* out;             // y or dx
  GrnPasses passes;
  int threads;
};

LRNJAX_DECLARE_KERNEL(PlanGrn, GrnJob)

}  // namespace lrnjax
