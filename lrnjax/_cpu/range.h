// How the kernels are right over the whole range of their types.
//
// Their loops serve ordinary magnitudes only: sums of squares up to kBoost, and not so small that
// squares were lost to underflow. Two rules then leave no wrong finite number:
//
//   - Where a sum is outside that range, the loop makes the result NaN.
//   - The backward pass carries its terms times kBoost. So they can overflow, which shows in the
//     result, but cannot underflow unless the result does.
//
// At the end of a task, the slow path in redo/ replaces what is not finite. It alone decides what
// a NaN or an infinity in the input gives.
#pragma once

#include "lanes.h"
#include "redo/redo.h"

namespace {

template <class F>
constexpr int kBoostExponent = std::numeric_limits<F>::max_exponent / 2;
template <class F>
constexpr F kBoost = sizeof(F) == 4 ? 0x1p64 : 0x1p512;
template <class F>
constexpr F kRootOfBoost = sizeof(F) == 4 ? 0x1p32 : 0x1p256;

template <class F>
constexpr F kLeastNormal = std::numeric_limits<F>::min();
template <class F>
constexpr F kNaN = std::numeric_limits<F>::quiet_NaN();

// Whether a norm is ordinary. V is F or a pack of F.
template <class F, class V>
INLINE auto IsOrdinaryNorm(V norm) {
  return (norm > 1 / kRootOfBoost<F>)&(norm < kRootOfBoost<F>);
}

// The scales that are ordinary for LRN with these constants.
template <class F>
class ScaleRange {
  using P = Pack<F>;

 public:
  // `weights` may be null.
  ScaleRange(F a, F beta, const F* weights, int64_t taps) {
    double total_weight = weights ? 0 : taps;
    double least_weight = 1;
    for (int64_t i = 0; weights && i < taps; ++i) {
      total_weight += __builtin_fabs(weights[i]);
      if (weights[i] > 0 && weights[i] < least_weight) least_weight = weights[i];
    }
    total_weight *= __builtin_fabs(a);
    least_square_ = 4 * kLeastNormal<F> / (least_weight * (a > 0 && a < 1 ? a : 1));

    // Underflow may take kLeastNormal from each square and from each product with a weight.
    least_ = (total_weight + taps) * kLeastNormal<F> / std::numeric_limits<F>::epsilon();
    // The power, and its product with the scale, must stay within kBoost too.
    least_ = __builtin_fmax(least_, __builtin_exp2(-kBoostExponent<F> / __builtin_fabs(beta)));
    most_ = __builtin_exp2(kBoostExponent<F> / __builtin_fmax(1, __builtin_fmax(beta, 1 - beta)));

    // The backward pass multiplies by the weights, and by a beta / kBoost.
    const bool factor_fits = a == 0 || beta == 0 || __builtin_fabs(a * beta) > 4 / kBoost<F>;
    if (!factor_fits || !(total_weight < kRootOfBoost<F>)) most_ = -1;
  }

  INLINE bool Contains(F scale) const { return scale >= least_ && scale <= most_; }

  // Makes a pack safe to compute with. A scale that is out of range becomes 1, and x becomes NaN
  // there, or 0 for an exact scale of 0. Returns whether there is nothing to redo.
  INLINE bool ScreenInput(P& x, P& scale, bool zeros_are_exact) const {
    if (__builtin_expect(zeros_are_exact, 0)) Replace(scale == 0, x, 0, scale);
    if (__builtin_expect(IsWellInside(scale), 1)) return true;
    Replace(IsOutside(scale), x, kNaN<F>, scale);
    return All(x == x);
  }

  // Likewise for g. Where that is 0, as in padding, a scale of 0 need not be exact.
  INLINE void ScreenCotangent(P& g, P& scale, bool zeros_are_exact) const {
    if (__builtin_expect(zeros_are_exact, 0)) Replace(scale == 0, g, 0, scale);
    if (__builtin_expect(IsWellInside(scale), 1)) return;
    Replace((scale == 0) & (g == 0), g, 0, scale);
    Replace(IsOutside(scale), g, kNaN<F>, scale);
  }

  // Whether no element from `begin` to `end` can vanish from a scale. A scale of 0 is then exact,
  // which keeps the windows of zeros after a ReLU off the slow path.
  template <class T>
  NOINLINE bool KeepsAll(const Array<T>& array, int64_t begin, int64_t end) const {
    const Array<T> x = array;
    P least = Splat(kInfinity<F>);
    for (int64_t i = begin; i < end; i += P::kSize) {
      // Taking 1 from the bits of a size turns 0 into a NaN, which the minimum ignores.
      const Mask<F> bits = BitCast<Int<F>>(x.At(i)) & std::numeric_limits<Int<F>>::max();
      const P size = BitCast<F>(bits - 1);
      least = EACH(F, Smaller(size.v[u], least.v[u]));
    }
    return All(least * least >= least_square_);
  }

 private:
  // A quick test, which may fail for scales just below `most_`.
  INLINE bool IsWellInside(P scale) const {
    const Vector<F>* s = scale.v;
    const Vector<F> least = Smaller(Smaller(s[0], s[1]), Smaller(s[2], s[3]));
    const Vector<F> sum = s[0] + s[1] + (s[2] + s[3]);  // unlike a maximum, it keeps a NaN
    return AllLanes(Smaller(least - least_, most_ - sum) >= 0);
  }

  INLINE Mask<F> IsOutside(P scale) const { return ((scale >= least_) & (scale <= most_)) == 0; }

  static INLINE void Replace(Mask<F> where, P& v, F value, P& scale) {
    v = Select(where, Splat(value), v);
    scale = Select(where, Splat<F>(1), scale);
  }

  F least_, most_;
  F least_square_;  // that survives its weight
};

// kBoost * g * x * power / scale. In this order, only a product that is negligible can underflow.
template <class F>
INLINE Pack<F> BoostedTerm(Pack<F> x, Pack<F> g, Pack<F> scale, Pack<F> power) {
  return g * (x * kBoost<F> / scale) * power;
}

}  // namespace
