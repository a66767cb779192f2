// The fused LRN-pool's steps that stay within a pixel. Each is one short loop over a chunk in the
// L1 cache, and copies members to locals, so that stores cannot force reloads.
//
// A chunk is flat, so a few channels waste no lanes. It starts at a pixel, so one table gives each
// element's channel and another its bias.
#pragma once

#include "constant_grads.h"
#include "pool/images.h"
#include "power.h"
#include "range.h"

namespace {

// LRN's window over the channels of a chunk.
template <class F>
struct ChannelWindow {
  const Int<F>* channel;  // of each element
  Int<F> channels, before, after;

  INLINE ChannelWindow Mirrored() const { return {channel, channels, after, before}; }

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
        range_(a_, beta_, nullptr, job.before + 1 + job.after),
        channel_(scratch.Take<Int<F>>(size)),
        bias_(scratch.Take<F>(size)),
        terms_(scratch.Take<F>(size, Max(job.before, job.after))),
        u_(scratch.Take<F>(size, Max(job.before, job.after))),
        d_(scratch.Take<F>(size)) {}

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
    const bool is_done =
        WithPower([&](auto power) { return MultiplyByPower(power, n, to, upcoming); });
    if (!is_done) Redo(n, nullptr, to, nullptr);
  }

  // Takes the cotangent d back through LRN and ReLU. If `constant_grads` is not null, adds the
  // chunk's share of the gradients of a, beta and k to it.
  void Backpropagate(int64_t n, F* to, double* constant_grads, Upcoming first,
                     Upcoming second) const {
    ConstantGrads<F> grads = WithPower([&](auto power) {
      return constant_grads ? StoreTerms<true>(power, n, to, first)
                            : StoreTerms<false>(power, n, to, first);
    });
    grads.of_a = Gradient(n, to, second);
    // A term or a product that is not finite shows in the gradient of a.
    if (!constant_grads) {
      if (!__builtin_isfinite(SumOfLanes<F>(grads.of_a))) Redo(n, d_, to, nullptr);
      return;
    }
    double sums[lrnjax::kConstants] = {};
    grads.AddTo(sums, beta_);
    if (!AreFinite(sums, lrnjax::kConstants)) Redo(n, d_, to, sums);
    for (int i = 0; i < lrnjax::kConstants; ++i) constant_grads[i] += sums[i];
  }

 private:
  F Constant(lrnjax::LrnConstant which) const {
    return Array<F>(job_.constants, group_, lrnjax::kConstants).data[which];
  }

  template <class Function>
  INLINE auto WithPower(Function f) const {
    return beta_ == UsualPower<F>::kBeta ? f(UsualPower<F>{}) : f(power_);
  }

  // Hands the chunk to LRN's slow path. `g` is null forward, and `sums` may be.
  COLD void Redo(int64_t n, const F* g, F* to, double* sums) const {
    lrnjax::LrnJob lrn{};
    lrn.type = sizeof(F) == 4 ? Type::kF32 : Type::kF64;
    lrn.groups = 1;
    lrn.elements = n;
    lrn.axis_count = 1;
    lrn.axes[0] = {1, job_.channels, job_.before, job_.after};
    lrn.taps = job_.before + 1 + job_.after;
    lrn.constants = Array<F>(job_.constants, group_, lrnjax::kConstants).data;
    lrn.x = u_;
    lrn.g = g;
    lrn.out = to;
    lrn.constant_grads = sums;
    lrnjax::RedoLrn(lrn, 0, {0, n, n, 1}, sums);
  }

  bool ZerosAreExact(int64_t n) const {
    return k_ == 0 && range_.KeepsAll(Array<F>(u_, 0, n), 0, n);
  }

  ChannelWindow<F> Window() const {
    return {channel_, static_cast<Int<F>>(job_.channels), static_cast<Int<F>>(job_.before),
            static_cast<Int<F>>(job_.after)};
  }

  // Calls f(i, scale) for each pack. A scale is computed an iteration early, so that its loads
  // overlap the long chain of products in f.
  template <class Function>
  INLINE void ForScales(int64_t n, Function f) const {
    const ChannelWindow<F> window = Window();
    const F* u = u_;
    const F a = a_;
    const F k = k_;
    const auto scale_at = [&](int64_t i) ALWAYS_INLINE {
      P sum = Load(u + i) * Load(u + i);
      window.ForNeighbours(i, [&](int64_t j, Mask<F> has_it) ALWAYS_INLINE {
        const P v = Select(has_it, Load(u + j), P{});
        sum = sum + v * v;
      });
      return k + a * Inside(n - i, sum);
    };
    P next_scale{};
    for (int64_t i = -kSize; i < n; i += kSize) {
      const P scale = next_scale;
      if (i + kSize < n) next_scale = scale_at(i + kSize);
      if (i >= 0) f(i, scale);
    }
  }

  // The first `count` lanes. Those beyond the chunk hold anything.
  static INLINE P Inside(int64_t count, P v) {
    return __builtin_expect(count < kSize, 0) ? Keep(FirstLanes<F>(count), v) : v;
  }

  // Returns whether there is nothing to redo.
  template <class AnyPower>
  NOINLINE bool MultiplyByPower(AnyPower power, int64_t n, F* to, Upcoming upcoming) const {
    const F* u = u_;
    const ScaleRange<F> range = range_;
    const bool zeros_are_exact = ZerosAreExact(n);
    bool is_done = true;
    ForScales(n, [&](int64_t i, P scale) ALWAYS_INLINE {
      upcoming.Fetch(i);
      P x = Load(u + i);
      is_done &= range.ScreenInput(x, scale, zeros_are_exact);
      Store(to + i, x * power(scale));
    });
    return is_done;
  }

  // Stores `direct` and the terms, as in lrn/lrn.cc. With kGrads, sums those for beta and k.
  template <bool kGrads, class AnyPower>
  NOINLINE ConstantGrads<F> StoreTerms(AnyPower power, int64_t n, F* direct,
                                       Upcoming upcoming) const {
    const F* u = u_;
    const F* d = d_;
    F* terms = terms_;
    const ScaleRange<F> range = range_;
    const bool zeros_are_exact = ZerosAreExact(n);
    ConstantGrads<F> grads;
    ForScales(n, [&](int64_t i, P scale) ALWAYS_INLINE {
      upcoming.Fetch(i);
      P g = Load(d + i);
      range.ScreenCotangent(g, scale, zeros_are_exact);
      P log2;
      const P factor = power(scale, kGrads ? &log2 : nullptr);
      const P term = BoostedTerm(Load(u + i), g, scale, factor);
      Store(direct + i, g * factor);
      Store(terms + i, term);
      if constexpr (kGrads) grads.Add(Inside(n - i, term), scale, log2);
    });
    return grads;
  }

  // Turns `direct` into the gradient of u, which is 0 where ReLU cut u off. Returns the chunk's
  // share of the gradient of a.
  NOINLINE Vector<F> Gradient(int64_t n, F* direct, Upcoming upcoming) const {
    const F* u = u_;
    const F* terms = terms_;
    const F factor = -2 * a_ * beta_ / kBoost<F>;
    const ChannelWindow<F> window = Window().Mirrored();
    const F cut_off = job_.relu ? 0 : kNaN<F>;  // no u equals NaN
    Vector<F> of_a{};
    for (int64_t i = 0; i < n; i += kSize) {
      upcoming.Fetch(i);
      P sum = Load(terms + i);
      window.ForNeighbours(i, [&](int64_t j, Mask<F> has_it) ALWAYS_INLINE {
        sum = Select(has_it, sum + Load(terms + j), sum);
      });
      const P x = Inside(n - i, Load(u + i));
      const P product = Inside(n - i, x * sum);
      Store(direct + i, Select(x == cut_off, P{}, Load(direct + i) + product * factor));
      of_a += Products(product, x);
    }
    return of_a;
  }

  const PoolJob& job_;
  const int64_t group_;
  const F a_, beta_, k_;
  const Power<F> power_;
  const ScaleRange<F> range_;
  Int<F>* const channel_;
  F* const bias_;
  F* const terms_;
  F* const u_;
  F* const d_;
};

}  // namespace
