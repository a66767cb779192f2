// GRN's steps between its two passes over an image, which turn each channel's sums into factors.
#pragma once

#include "grn/grn.h"
#include "lanes.h"
#include "range.h"

namespace {

using lrnjax::GrnJob;

// What to multiply a channel by, given its sum of squares: 1, or a power of two that keeps the
// squares in range. A dead channel after a GELU is that small, and is too common for the slow path.
template <class F>
INLINE Pack<F> RescaleFactor(Pack<F> sum_of_squares) {
  constexpr F kHuge = sizeof(F) == 4 ? 0x1p80 : 0x1p640;
  const Pack<F> unless_small = Select(sum_of_squares > kHuge, Splat(1 / kHuge), Splat<F>(1));
  return Select(sum_of_squares < 1 / kHuge, Splat(kHuge), unless_small);
}

// One image's arrays with a value for each channel. The arguments of type F* are such arrays too,
// in padded scratch.
template <class F>
struct Channels {
  static constexpr int kSize = Pack<F>::kSize;

  int64_t count;
  F epsilon;
  Array<F> gamma, beta, norms, sum_gx, sum_g;

  Channels(const GrnJob& job, int64_t image)
      : count(job.channels),
        epsilon(job.epsilon),
        gamma(job.gamma, image / (job.images / job.groups), count),
        beta(job.beta, image / (job.images / job.groups), count),
        norms(job.norms, image, count),
        sum_gx(job.sum_gx, image, count),
        sum_g(job.sum_g, image, count) {}

  // Sets each channel's RescaleFactor. Returns whether any is not 1.
  static NOINLINE bool SetRescaleFactors(Range range, const F* sums, F* factors) {
    bool any = false;
    for (int64_t c = range.begin; c < range.end; c += kSize) {
      const Pack<F> factor = RescaleFactor(Load(sums + c));
      Store(factors + c, factor);
      any |= !All(Select(FirstLanes<F>(range.end - c), factor, Splat<F>(1)) == 1);
    }
    return any;
  }

  NOINLINE void SetNorms(Range range, const F* sums, const F* factors) const {
    for (int64_t c = range.begin; c < range.end; c += kSize) {
      norms.Put(c, range.end, Sqrt(Load(sums + c)) / Load(factors + c), 0);
    }
  }

  // The mean of the norms plus epsilon, or 1 for an image of zeros. It is NaN unless it and gamma
  // are ordinary.
  NOINLINE F Divisor() const {
    Pack<F> total{};
    Mask<F> gamma_fits = Splat<Int<F>>(-1);
    for (int64_t c = 0; c < count; c += kSize) {
      total = total + norms.At(c);
      gamma_fits = gamma_fits & (gamma.At(c) * gamma.At(c) < kBoost<F>);
    }
    const F divisor = Total(total) == 0 ? 1 : Total(total) / count + epsilon;
    return IsOrdinaryNorm<F>(divisor) && All(gamma_fits) ? divisor : kNaN<F>;
  }

  // y = x * gain + offset. Returns false if the image needs the slow path.
  NOINLINE bool ForwardFactors(Range range, F* gains, F* offsets) const {
    const F divisor = Divisor();
    for (int64_t c = range.begin; c < range.end; c += kSize) {
      Store(gains + c, 1 + gamma.At(c) * (norms.At(c) / divisor));
      Store(offsets + c, beta.At(c));
    }
    return divisor > 0;
  }

  // dx = g * gain + x * first * second, where first * second is the norm's gradient over the norm.
  // Returns false if the image needs the slow path.
  NOINLINE bool BackwardFactors(Range range, Array<F> boosted_sum_gx, F* gains, F* firsts,
                                F* seconds) const {
    const F divisor = Divisor();
    Pack<F> total{};
    for (int64_t c = 0; c < count; c += kSize) {
      total = total + gamma.At(c) * boosted_sum_gx.At(c) * (norms.At(c) / divisor);
    }
    const F mean = Total(total) / count;
    bool fits = true;
    for (int64_t c = range.begin; c < range.end; c += kSize) {
      const Pack<F> norm = norms.At(c);
      const Pack<F> norm_grad = (gamma.At(c) * boosted_sum_gx.At(c) - mean) / (divisor * kBoost<F>);
      // x / norm can underflow, which matters only if a large gradient then multiplies it.
      const Pack<F> lift = Select((norm > 1) & (norm_grad * norm_grad > 1), norm, Splat<F>(1));
      Store(gains + c, 1 + gamma.At(c) * (norm / divisor));
      Store(firsts + c, Drop(norm == 0, lift / norm));
      Store(seconds + c, Drop(norm == 0, norm_grad / lift));
      fits &= All(norm_grad * 0 == 0);
    }
    return fits;
  }
};

}  // namespace
