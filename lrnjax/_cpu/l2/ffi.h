// L2 normalization's FFI entries. A norm is over `length` elements that lie `stride` apart.
#pragma once

#include "runner.h"

namespace lrnjax {

// `norms` is optional.
void L2Forward(Runner runner, Input x, Output y, Output norms, int64_t stride, int64_t length,
               double epsilon);

void L2Backward(Runner runner, Input x, Input g, Input norms, Output dx, int64_t stride,
                int64_t length, double epsilon, double slope_at_zero);

}  // namespace lrnjax
