// Keeps the sums of L2 normalization and GRN in range. Multiplying by a power of two is exact.
#pragma once

#include "simd.h"

namespace {

// A sum above this, or below its inverse, may have lost terms to overflow or underflow.
template <class F>
constexpr F kHuge = sizeof(F) == 4 ? 0x1p80 : 0x1p640;

// What to multiply x by, given its sum of squares: 1, or a power of two that moves it towards 1.
// V is F or a pack of F.
template <class F, class V>
INLINE V RescaleFactor(V sum_of_squares) {
  const V unless_small = Select(sum_of_squares > kHuge<F>, V{} + 1 / kHuge<F>, V{} + 1);
  return Select(sum_of_squares < 1 / kHuge<F>, V{} + kHuge<F>, unless_small);
}

}  // namespace
