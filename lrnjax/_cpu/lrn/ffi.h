// LRN's FFI entries. `axes` holds stride, length, before and after for each of 1 or 2 windows, in
// memory order. `weights` and `scale` are optional.
#pragma once

#include "runner.h"

namespace lrnjax {

void LrnForward(Runner runner, Input x, Input constants, Input weights, Output y, Output scale,
                Ints axes);

// `grads` is optional. It holds those of a, beta and k, and then of the weights if it is longer.
void LrnBackward(Runner runner, Input x, Input constants, Input weights, Input g, Input scale,
                 Output dx, Output grads, Ints axes, bool constant_grads);

}  // namespace lrnjax
