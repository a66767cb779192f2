// GRN's steps between its two passes over an image, which turn each channel's sums into factors.
#pragma once

#include "grn/grn.h"
#include "lanes.h"
#include "rescale.h"

namespace {

using lrnjax::GrnJob;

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
      const Pack<F> factor = RescaleFactor<F>(Load(sums + c));
      Store(factors + c, factor);
      any |= Any(Drop(factor == 1, FirstLanes<F>(range.end - c)));
    }
    return any;
  }

  NOINLINE void SetNorms(Range range, const F* sums, const F* factors) const {
    for (int64_t c = range.begin; c < range.end; c += kSize) {
      norms.Put(c, range.end, Sqrt(Load(sums + c)) / Load(factors + c), 0);
    }
  }

  // The mean of the norms plus epsilon, or 1 if that is 0.
  NOINLINE F Divisor() const {
    F mean = MeanOfNormsTimes(1);
    if (mean == kInfinity<F>) mean = MeanOfNormsTimes(1 / kHuge<F>) * kHuge<F>;
    return mean + epsilon == 0 ? 1 : mean + epsilon;
  }

  // The backward pass sums g * x times this, since only that sum's ratio to the divisor must be in
  // range. It needs all the image's norms.
  F BackwardRescaleFactor() const {
    const F divisor = Divisor();
    return RescaleFactor<F>(divisor * divisor);
  }

  // y = x * gain + offset
  NOINLINE void ForwardFactors(Range range, F* gains, F* offsets) const {
    const F divisor = Divisor();
    for (int64_t c = range.begin; c < range.end; c += kSize) {
      Store(gains + c, 1 + gamma.At(c) * (norms.At(c) / divisor));
      Store(offsets + c, beta.At(c));
    }
  }

  // dx = g * gain + x * inverse * norm_grad, where `inverse` is lift / norm, and `norm_grad` is the
  // gradient of the norm divided by `lift`.
  NOINLINE void BackwardFactors(Range range, Array<F> scaled_sum_gx, F* gains, F* inverses,
                                F* norm_grads) const {
    const F divisor = Divisor();
    const F scaled_divisor = divisor * BackwardRescaleFactor();
    Pack<F> total{};
    for (int64_t c = 0; c < count; c += kSize) {
      total = total + gamma.At(c) * scaled_sum_gx.At(c) * (norms.At(c) / divisor);
    }
    const F mean = Total(total) / count;
    for (int64_t c = range.begin; c < range.end; c += kSize) {
      const Pack<F> norm = norms.At(c);
      const Pack<F> norm_grad = (gamma.At(c) * scaled_sum_gx.At(c) - mean) / scaled_divisor;
      // The inverse of the largest norms would be subnormal, and count as 0.
      const Pack<F> lift = Select(norm > kHuge<F>, Splat<F>(4), Splat<F>(1));
      Store(gains + c, 1 + gamma.At(c) * (norm / divisor));
      Store(inverses + c, Drop(norm == 0, lift / norm));
      Store(norm_grads + c, Drop(norm == 0, norm_grad / lift));
    }
  }

 private:
  F MeanOfNormsTimes(F factor) const {
    Pack<F> total{};
    for (int64_t c = 0; c < count; c += kSize) total = total + norms.At(c) * factor;
    return Total(total) / count;
  }
};

}  // namespace
