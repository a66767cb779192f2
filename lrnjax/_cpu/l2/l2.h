#pragma once

#include "job.h"

namespace lrnjax {

// The arrays of one L2 normalization.
struct L2Job {
  Type type;
  int64_t elements;
  Axis axis;  // the axes of a norm, taken as one
  double epsilon, slope_at_zero;
  const void* x;
  const void* g;  // null in the forward pass
  void* norms;    // written forward, unless null; read backward
  void* out;      // y or dx
  int threads;
};

LRNJAX_DECLARE_KERNEL(PlanL2, L2Job)

}  // namespace lrnjax
