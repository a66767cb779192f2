// One task of LRN: its arrays, its runs (tiling.h), and the stages that work element by element.
//
// Each stage is one short loop over a run, since a processor overlaps the rounds of a short loop
// far better. Each copies what it reads, or its stores would make the compiler reload that. A
// stage's kPlain form is for a run of whole packs, away from the array's ends: it checks and calls
// nothing.
#pragma once

#include "arrays.h"
#include "lrn/lrn.h"
#include "lrn/tiling.h"
#include "lrn/window.h"
#include "power.h"

namespace {

// Where the gradients are among a task's sums.
enum { kGradA, kGradBeta, kGradK, kGradWeights };

// What the backward pass keeps of the last few runs. Each array's first pack is repeated after its
// end, so that a load need not wrap around.
template <class F>
struct Ring {
  F* direct;     // g * scale^-beta
  F* terms;      // x / scale, or its product with `direct`: see Task::Ratios and Task::Terms
  int64_t wrap;  // a mask for the index

  INLINE void Put(F* array, int64_t i, Pack<F> v) const {
    Store(array + (i & wrap), v);
    if (__builtin_expect((i & wrap) == 0, 0)) Store(array + wrap + 1, v);
  }
};

// The products of two packs, added up into one vector.
template <class F>
INLINE Vector<F> Products(Pack<F> a, Pack<F> b) {
  return a.v[0] * b.v[0] + a.v[1] * b.v[1] + a.v[2] * b.v[2] + a.v[3] * b.v[3];
}
template <class F>
INLINE double SumOfLanes(Vector<F> v) {
  return Fold<F, kBytes>(v, [](auto l, auto r) { return l + r; });
}

inline int64_t Taps(const Job& job) {
  int64_t taps = 1;
  for (int i = 0; i < job.axis_count; ++i) taps *= job.axes[i].before + 1 + job.axes[i].after;
  return taps;
}

template <class T>
struct Task {
  using F = Wide<T>;
  static constexpr int kSize = Pack<F>::kSize;

  // The largest x whose square is finite. It keeps the product of `direct` and x / scale from
  // underflowing where x would multiply it back into range.
  static constexpr F kBoost = sizeof(F) == 4 ? 0x1p64 : 0x1p512;

  const Tiling t;
  const Array<T> x, g, out;
  const Array<F> saved;
  const F* const weights;  // may be null
  F* const scales;         // one run of them
  const F a, beta, k;
  const Power<F> power;
  int64_t begin, width;  // of its first run

  // Takes `tiling.width` elements from `scratch`.
  Task(const Job& job, const Tiling& tiling, int64_t group, int64_t index, F*& scratch)
      : t(tiling),
        x(job.x, group, job.elements),
        g(job.g, group, job.elements),
        out(job.out, group, job.elements),
        saved(job.statistic, group, job.elements),
        weights(Array<F>(job.weights, group, Taps(job)).data),
        scales(scratch),
        a(Array<F>(job.constants, group, 3).data[0]),
        beta(Array<F>(job.constants, group, 3).data[1]),
        k(Array<F>(job.constants, group, 3).data[2]),
        power(beta) {
    scratch += t.width;
    const int64_t column = index % t.across * t.width;
    begin = index / t.across * t.runs * t.pitch + column;
    width = Min(t.width, t.pitch - column);
  }

  int64_t Begin(int64_t run) const { return begin + run * t.pitch; }
  int64_t End(int64_t run) const { return Min(Begin(run) + width, x.size); }

  // An element's index in the ring, less its index in the array.
  int64_t RingOffset(int64_t run) const { return run * t.width - Begin(run); }

  // Whether a run's windows load nothing from beyond the array.
  bool IsInside(int64_t run) const {
    return Begin(run) >= t.before && End(run) + t.after + kSize <= x.size;
  }
  bool IsPlain(int64_t run) const {
    return sizeof(F) == 4 && width % kSize == 0 && IsInside(run) && !power.CallsLibrary();
  }

  // y from `scales`, which it also saves if asked to.
  template <bool kPlain>
  NOINLINE void Output(int64_t run) const {
    const Array<T> x = this->x, y = out;
    const Array<F> saved = this->saved;
    const Power<F> power = this->power;
    const int64_t end = End(run), next = t.pitch;
    const F* scales = this->scales;
    for (int64_t i = Begin(run); i < end; i += kSize, scales += kSize) {
      const Pack<F> scale = Load(scales), v = x.template At<kPlain>(i);
      if (saved.data) saved.template Put<kPlain>(i, end, scale, next);
      y.template Put<kPlain>(i, end, power.template Times<kPlain>(v, scale), next);
    }
  }

  // Fills the ring with `direct` and kBoost * direct * x / scale.
  template <bool kPlain>
  NOINLINE void Terms(int64_t run, Ring<F> ring) const {
    const Power<F> power = this->power;
    const auto loop = [&](auto times_power) ALWAYS_INLINE {
      ForEachPack<kPlain>(run,
                          [&](int64_t slot, int64_t, auto x, auto g, auto scale) ALWAYS_INLINE {
                            // A scale that the caller gives may be 0 whatever k is.
                            const Mask<F> zero = IsZero(scale);
                            const Pack<F> direct = times_power(g, scale, zero);
                            Store(ring.direct + (slot & ring.wrap), direct);
                            ring.Put(ring.terms, slot, direct * Drop(zero, x * kBoost / scale));
                          });
    };
    if constexpr (kPlain) {
      if (beta == 0.75) {  // the usual beta has a loop with no branch
        return loop([](auto g, auto s, auto zero)
                        ALWAYS_INLINE { return g * Drop(zero, FromRoot(Root(s))); });
      }
    }
    loop([&](auto g, auto s, auto) ALWAYS_INLINE { return power.template Times<kPlain>(g, s); });
  }

  // Fills the ring with `direct` and x / scale. With kGrads, adds to the gradients of beta and k.
  template <bool kPlain, bool kGrads>
  NOINLINE void Ratios(int64_t run, Ring<F> ring, double* sums) const {
    const Power<F> power = this->power;
    Vector<F> of_beta{}, of_k{};
    ForEachPack<kPlain>(
        run, [&](int64_t slot, int64_t left, auto x, auto g, auto scale) ALWAYS_INLINE {
          if (!kPlain && left < kSize) g = Keep(Load(kFirstLanes<F>.Get(left)), g);
          Pack<F> log2;
          const Pack<F> direct = power.template Times<kPlain>(g, scale, kGrads ? &log2 : nullptr);
          const Pack<F> ratio = Drop(IsZero(scale), x / scale);
          ring.Put(ring.direct, slot, direct);
          ring.Put(ring.terms, slot, ratio);
          if (kGrads) of_beta += Products(direct * x, log2), of_k += Products(direct, ratio);
        });
    if (kGrads) {
      sums[kGradBeta] -= 0.6931471805599453 * SumOfLanes<F>(of_beta);
      sums[kGradK] -= beta * SumOfLanes<F>(of_k);
    }
  }

 private:
  // Calls body(index in the ring, elements left in the run, x, g, scale).
  template <bool kPlain, class Body>
  INLINE void ForEachPack(int64_t run, Body body) const {
    const Array<T> x = this->x, g = this->g;
    const Array<F> saved = this->saved;
    const int64_t end = End(run), next = t.pitch, offset = RingOffset(run);
    const F* scales = this->scales;
    for (int64_t i = Begin(run); i < end; i += kSize, scales += kSize) {
      g.Prefetch(i + next);
      if (saved.data) saved.Prefetch(i + next), x.Prefetch(i + next);
      const Pack<F> scale = saved.data ? saved.template At<kPlain>(i) : Load(scales);
      body(i + offset, end - i, x.template At<kPlain>(i), g.template At<kPlain>(i), scale);
    }
  }
};

}  // namespace
