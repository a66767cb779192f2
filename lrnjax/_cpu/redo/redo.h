// The slow path. It computes one element at a time, straight from the formulas, with numbers that
// neither overflow nor underflow. range.h says when a kernel calls it.
//
// These functions are compiled once, and serve every instruction set.
#pragma once

#include "grn/grn.h"
#include "l2/l2.h"
#include "lrn/lrn.h"

namespace lrnjax {

// `count` runs of `width` consecutive indices, which start `pitch` apart.
struct Runs {
  int64_t begin, width, pitch, count;
};

// Replaces each y or dx in these runs of a group that is not finite, and forward its scale too.
// `sums` are these runs' gradients, as in the plan. They are replaced if one is not finite.
void RedoLrn(const LrnJob& job, int64_t group, Runs elements, double* sums);

// Replaces each of these lines in which a result is not finite, and forward its norm too. A line's
// index is that of its norm.
void RedoL2(const L2Job& job, Runs lines);

// Writes y, or dx and the two sums, for the channels from `begin` to before `end` of one image.
void RedoGrn(const GrnJob& job, int64_t image, int64_t begin, int64_t end);

}  // namespace lrnjax
