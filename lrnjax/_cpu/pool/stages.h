// The block's steps that stay within a pixel, each one short loop over a chunk in the L1 cache.
//
// A chunk is flat, so a few channels waste no lanes. It starts at a pixel, so one table gives each
// element's channel and another its bias.
#pragma once

#include "arrays.h"
#include "pool/rows.h"
#include "power.h"

namespace {

template <class F>
class Stages {
  using P = Pack<F>;
  static constexpr int kSize = P::kSize;

 public:
  const int64_t size;  // elements in a chunk, at most

  Stages(const PoolJob& job, Scratch& scratch)
      : size(ChunkPixels(job) * job.channels),
        job_(job),
        before_(Min(job.before, job.channels - 1)),
        after_(Min(job.after, job.channels - 1)),
        channel_(scratch.Take<Int<F>>(size)),
        bias_(scratch.Take<F>(size)),
        ratios_(TakeWithMargins(scratch)),
        u_(TakeWithMargins(scratch)),
        d_(TakeWithMargins(scratch)) {}

  // LRN's input, and the cotangent of its result and then of its input. Forward, d is spare.
  F* u() const { return u_; }
  F* d() const { return d_; }

  void SetGroup(int64_t group) {
    const F* constants = static_cast<const F*>(job_.constants) + 3 * group;
    a_ = constants[0], beta_ = constants[1], k_ = constants[2];
    const F* bias = static_cast<const F*>(job_.bias);
    for (int64_t i = 0, c = 0; i < size + kSize; ++i, c = c + 1 < job_.channels ? c + 1 : 0) {
      channel_[i] = static_cast<Int<F>>(c);
      bias_[i] = bias ? bias[group * job_.channels + c] : F(-0.0);
    }
  }

  // relu(x + bias), for the n elements from `at`.
  NOINLINE void Activate(const Row& x, int64_t at, int64_t n, F* to) const {
    const P floor = Splat<F>(job_.relu ? 0 : -kInfinity<F>);
    x.Get(at, n, to, [floor, bias = bias_](int64_t i, P v) ALWAYS_INLINE {
      v = v + Load(bias + i);
      return EACH(F, Larger(floor.v[u], v.v[u]));
    });
  }

  // LRN of u. `to` must not be u, which later windows still read.
  NOINLINE void Normalize(int64_t n, F* to, Upcoming upcoming) const {
    const F* u = u_;
    const bool may_be_zero = k_ < kLeast<F>;
    WithGain(beta_, [&](auto gain) ALWAYS_INLINE {
      ForScales(n, [&](int64_t i, P scale) ALWAYS_INLINE {
        upcoming.Fetch(i);
        P power = gain(scale);
        if (__builtin_expect(may_be_zero, 0)) power = Drop(IsZero(scale), power);
        Store(to + i, Load(u + i) * power);
      });
    });
  }

  // Takes the cotangent d back through LRN and ReLU.
  void Backpropagate(int64_t n, F* to, Upcoming first, Upcoming second) const {
    Terms(n, first), Gradient(n, to, second);
  }

 private:
  F* TakeWithMargins(Scratch& scratch) const {
    const int64_t margin = CeilDiv(Max(before_, after_), 16) * 16;
    return reinterpret_cast<F*>(reinterpret_cast<uintptr_t>(scratch.Take<F>(size + 2 * margin)) +
                                margin * sizeof(F));
  }

  // Calls add(j, mask) for each neighbour j of the pack at i. The mask says which lanes have it.
  template <class Function>
  static INLINE void ForNeighbours(int64_t i, Mask<F> channel, Int<F> channels, Int<F> before,
                                   Int<F> after, Function add) {
    for (Int<F> d = before; d > 0; --d) add(i - d, channel > d - 1);
    for (Int<F> d = 1; d <= after; ++d) add(i + d, channel < channels - d);
  }

  // Calls f(i, scale) for each pack. A scale is summed a round early, so that its loads overlap the
  // long chain of products in f.
  template <class Function>
  INLINE void ForScales(int64_t n, Function f) const {
    const Int<F>*channel = channel_, channels = job_.channels, before = before_, after = after_;
    const F *u = u_, a = a_, k = k_;
    const auto scale_at = [&](int64_t i) ALWAYS_INLINE {
      P sum = Load(u + i) * Load(u + i);
      ForNeighbours(i, Load(channel + i), channels, before, after,
                    [&](int64_t j, Mask<F> m) ALWAYS_INLINE {
                      const P v = Select(m, Load(u + j), P{});
                      sum = sum + v * v;
                    });
      if (__builtin_expect(a == 0, 0)) sum = Drop(sum == kInfinity<F>, sum);
      return k + a * sum;
    };
    P next{};
    for (int64_t i = -kSize; i < n; i += kSize) {
      const P scale = next;
      if (i + kSize < n) next = scale_at(i + kSize);
      if (i >= 0) f(i, scale);
    }
  }

  // d becomes d * scale^-beta, and the ratios u / scale. Their product could underflow.
  NOINLINE void Terms(int64_t n, Upcoming upcoming) const {
    const F* u = u_;
    F *d = d_, *ratios = ratios_;
    const bool may_be_zero = k_ < kLeast<F>;
    WithGain(beta_, [&](auto gain) ALWAYS_INLINE {
      ForScales(n, [&](int64_t i, P scale) ALWAYS_INLINE {
        upcoming.Fetch(i);
        P power = gain(scale), ratio = Load(u + i) / scale;
        if (__builtin_expect(may_be_zero, 0)) {
          power = Drop(IsZero(scale), power), ratio = Drop(IsZero(scale), ratio);
        }
        Store(d + i, Load(d + i) * power);
        Store(ratios + i, ratio);
      });
    });
  }

  NOINLINE void Gradient(int64_t n, F* to, Upcoming upcoming) const {
    const Int<F>*channel = channel_, channels = job_.channels, before = before_, after = after_;
    const F *u = u_, *d = d_, *ratios = ratios_, factor = -2 * a_ * beta_;
    const F cut = job_.relu ? 0 : __builtin_nan("");  // the value of u that passes no gradient
    for (int64_t i = 0; i < n; i += kSize) {
      upcoming.Fetch(i);
      const P weight = factor * Load(u + i);
      P sum = Load(d + i) + Load(d + i) * (Load(ratios + i) * weight);
      ForNeighbours(i, Load(channel + i), channels, after, before,
                    [&](int64_t j, Mask<F> m) ALWAYS_INLINE {
                      sum = Select(m, sum + Load(d + j) * (Load(ratios + j) * weight), sum);
                    });
      Store(to + i, Select(Load(u + i) == cut, P{}, sum));
    }
  }

  const PoolJob& job_;
  const int64_t before_, after_;
  Int<F>* const channel_;
  F *const bias_, *const ratios_, *const u_, *const d_;
  F a_ = 0, beta_ = 0, k_ = 0;
};

}  // namespace
