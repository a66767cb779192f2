// The fused LRN-pool's steps that stay within a pixel. Each is one short loop over a chunk in the
// L1 cache, and copies members to locals, so that stores cannot force reloads.
//
// A chunk is flat, so a few channels waste no lanes. It starts at a pixel, so one table gives each
// element's channel and another its bias.
#pragma once

#include "constant_grads.h"
#include "pool/images.h"
#include "power.h"

namespace {

// LRN's window over the channels of a chunk.
template <class F>
struct ChannelWindow {
  const Int<F>* channel;  // of each element
  Int<F> channels, before, after;

  INLINE ChannelWindow Mirrored() const { return {channel, channels, after, before}; }
  INLINE ChannelWindow Alone() const { return {channel, channels, 0, 0}; }

  // Calls f(j, mask) for each neighbour j of the pack at i. The mask says which lanes have it.
  template <class Function>
  INLINE void ForNeighbours(int64_t i, Function f) const {
    const Mask<F> of_lanes = Load(channel + i);
    for (Int<F> d = before; d > 0; --d) f(i - d, of_lanes > d - 1);
    for (Int<F> d = 1; d <= after; ++d) f(i + d, of_lanes < channels - d);
  }
};

template <class F>
class Stages {
  using P = Pack<F>;
  static constexpr int kSize = P::kSize;

 public:
  const int64_t size;  // elements in a chunk, at most

  Stages(const PoolJob& job, int64_t group, Scratch& scratch)
      : size(ChunkPixels(job) * job.channels),
        job_(job),
        group_(group),
        a_(Constant(lrnjax::kA)),
        beta_(Constant(lrnjax::kBeta)),
        k_(Constant(lrnjax::kK)),
        power_(beta_),
        channel_(scratch.Take<Int<F>>(size)),
        bias_(scratch.Take<F>(size)),
        ratios_(scratch.Take<F>(size, Max(job.before, job.after))),
        u_(scratch.Take<F>(size, Max(job.before, job.after))),
        d_(scratch.Take<F>(size, Max(job.before, job.after))) {}

  // LRN's input.
  F* u() const { return u_; }
  // The cotangent of LRN's result. The forward pass may use it for anything.
  F* d() const { return d_; }

  // Must be called before any step.
  void FillTables() const {
    const F* bias = Array<F>(job_.bias, group_, job_.channels).data;
    for (int64_t i = 0, c = 0; i < size + kSize; ++i, c = c + 1 < job_.channels ? c + 1 : 0) {
      channel_[i] = static_cast<Int<F>>(c);
      bias_[i] = bias ? bias[c] : F(-0.0);  // adding -0 keeps the sign of a zero
    }
  }

  // relu(x + bias), for the n elements from `at`.
  NOINLINE void Activate(const PixelRow& x, int64_t at, int64_t n, F* to) const {
    const P floor = Splat<F>(job_.relu ? 0 : -kInfinity<F>);
    x.Get(at, n, to, [floor, bias = bias_](int64_t i, P v) ALWAYS_INLINE {
      v = v + Load(bias + i);
      return EACH(F, Larger(floor.v[u], v.v[u]));
    });
  }

  // LRN of u. `to` must not be u, which later windows still read.
  void Normalize(int64_t n, F* to, Upcoming upcoming) const {
    WithPower([&](auto power) { MultiplyByPower(power, n, to, upcoming); });
  }

  // Takes the cotangent d back through LRN and ReLU. If `constant_grads` is not null, adds the
  // chunk's share of the gradients of a, beta and k to it.
  void Backpropagate(int64_t n, F* to, double* constant_grads, Upcoming first,
                     Upcoming second) const {
    WithPower([&](auto power) {
      constant_grads ? StoreRatios<true>(power, n, constant_grads, first)
                     : StoreRatios<false>(power, n, nullptr, first);
    });
    Gradient(n, to, second);
  }

 private:
  F Constant(lrnjax::LrnConstant which) const {
    return Array<F>(job_.constants, group_, lrnjax::kConstants).data[which];
  }

  template <class Function>
  INLINE void WithPower(Function f) const {
    UsualPower<F>::Fits(beta_, k_) ? f(UsualPower<F>{}) : f(power_);
  }

  ChannelWindow<F> Window() const {
    return {channel_, static_cast<Int<F>>(job_.channels), static_cast<Int<F>>(job_.before),
            static_cast<Int<F>>(job_.after)};
  }

  // Calls f(i, sum of squares, scale) for each pack. A scale is computed an iteration early, so
  // that its loads overlap the long chain of products in f.
  template <class Function>
  INLINE void ForScales(int64_t n, Function f) const {
    const ChannelWindow<F> window = Window();
    const F* u = u_;
    const F a = a_;
    const F k = k_;
    const auto squares_at = [&](int64_t i) ALWAYS_INLINE {
      P sum = Load(u + i) * Load(u + i);
      window.ForNeighbours(i, [&](int64_t j, Mask<F> has_it) ALWAYS_INLINE {
        const P v = Select(has_it, Load(u + j), P{});
        sum = sum + v * v;
      });
      // 0 times squares that overflowed is still 0.
      if (__builtin_expect(a == 0, 0)) sum = Drop(sum == kInfinity<F>, sum);
      return sum;
    };
    P next_squares{};
    P next_scale{};
    for (int64_t i = -kSize; i < n; i += kSize) {
      const P squares = next_squares;
      const P scale = next_scale;
      if (i + kSize < n) {
        next_squares = squares_at(i + kSize);
        next_scale = k + a * next_squares;
      }
      if (i >= 0) f(i, squares, scale);
    }
  }

  template <class AnyPower>
  NOINLINE void MultiplyByPower(AnyPower power, int64_t n, F* to, Upcoming upcoming) const {
    const F* u = u_;
    ForScales(n, [&](int64_t i, P, P scale) ALWAYS_INLINE {
      upcoming.Fetch(i);
      Store(to + i, power.Times(Load(u + i), scale));
    });
  }

  // Multiplies d by scale^-beta, and stores u / scale apart, since their product could underflow.
  template <bool kGrads, class AnyPower>
  NOINLINE void StoreRatios(AnyPower power, int64_t n, double* constant_grads,
                            Upcoming upcoming) const {
    const F* u = u_;
    F* d = d_;
    F* ratios = ratios_;
    ConstantGrads<F> grads;
    ForScales(n, [&](int64_t i, P squares, P scale) ALWAYS_INLINE {
      upcoming.Fetch(i);
      P log2;
      P x = Load(u + i);
      P direct = power.Times(Load(d + i), scale, kGrads ? &log2 : nullptr);
      P ratio = power.Over(x, scale);
      Store(d + i, direct);
      Store(ratios + i, ratio);
      if constexpr (kGrads) {
        if (n - i < kSize) {  // the lanes beyond the chunk hold anything
          const Mask<F> inside = FirstLanes<F>(n - i);
          x = Keep(inside, x);
          direct = Keep(inside, direct);
          ratio = Keep(inside, ratio);
          squares = Keep(inside, squares);
        }
        grads.Add(x, direct, ratio, log2);
        // Where the squares overflowed, the ratio is 0 and so is the term.
        grads.of_a += Products(direct, ratio * Drop(squares == kInfinity<F>, squares));
      }
    });
    if (kGrads) grads.AddTo(constant_grads, beta_);
  }

  // The gradient of u, from what StoreRatios left. It is 0 where ReLU cut u off.
  NOINLINE void Gradient(int64_t n, F* to, Upcoming upcoming) const {
    const F* u = u_;
    const F* d = d_;
    const F* ratios = ratios_;
    const F factor = -2 * a_ * beta_;
    // Without a factor, a neighbour that is not finite must have no effect.
    const ChannelWindow<F> window = factor == 0 ? Window().Alone() : Window().Mirrored();
    const F cut_off = job_.relu ? 0 : __builtin_nan("");  // no u equals NaN
    for (int64_t i = 0; i < n; i += kSize) {
      upcoming.Fetch(i);
      const P weight = factor * Load(u + i);
      P sum = Load(d + i) + Load(d + i) * (Load(ratios + i) * weight);
      window.ForNeighbours(i, [&](int64_t j, Mask<F> has_it) ALWAYS_INLINE {
        sum = Select(has_it, sum + Load(d + j) * (Load(ratios + j) * weight), sum);
      });
      Store(to + i, Select(Load(u + i) == cut_off, P{}, sum));
    }
  }

  const PoolJob& job_;
  const int64_t group_;
  const F a_, beta_, k_;
  const Power<F> power_;
  Int<F>* const channel_;
  F* const bias_;
  F* const ratios_;
  F* const u_;
  F* const d_;
};

}  // namespace
