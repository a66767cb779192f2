// One task of LRN: its arrays, its runs (tiling.h), and the stages that work element by element.
//
// Each stage is one short loop over a run, since a processor overlaps the iterations of a short
// loop far better. Stages copy members to locals, so that stores cannot force reloads.
#pragma once

#include "arrays.h"
#include "constant_grads.h"
#include "lrn/lrn.h"
#include "lrn/tiling.h"
#include "power.h"
#include "range.h"

namespace {

// What the backward pass keeps of the last few runs. Each array's first pack is repeated after its
// end, so that a load need not wrap around.
template <class F>
struct Ring {
  F* direct;     // g * scale^-beta
  F* terms;      // direct * x / scale, times kBoost
  int64_t wrap;  // a mask for the index

  INLINE void Put(F* array, int64_t i, Pack<F> v) const {
    Store(array + (i & wrap), v);
    if (__builtin_expect((i & wrap) == 0, 0)) Store(array + wrap + 1, v);
  }
};

template <class T>
struct LrnTask {
  using F = Wide<T>;
  static constexpr int kSize = Pack<F>::kSize;

  const LrnTiling tiling;
  const Array<T> x, g, out;
  const Array<F> saved_scale;
  const F* const weights;  // may be null
  F* const scales;         // of one run
  const F a, beta, k;
  const Power<F> power;
  const ScaleRange<F> range;
  int64_t begin, width;  // of its first run

  // Takes `tiling.width` elements from `scratch`.
  LrnTask(const LrnJob& job, const LrnTiling& tiling, int64_t group, int64_t index, F*& scratch)
      : tiling(tiling),
        x(job.x, group, job.elements),
        g(job.g, group, job.elements),
        out(job.out, group, job.elements),
        saved_scale(job.scale, group, job.elements),
        weights(Array<F>(job.weights, group, job.taps).data),
        scales(scratch),
        a(Array<F>(job.constants, group, lrnjax::kConstants).data[lrnjax::kA]),
        beta(Array<F>(job.constants, group, lrnjax::kConstants).data[lrnjax::kBeta]),
        k(Array<F>(job.constants, group, lrnjax::kConstants).data[lrnjax::kK]),
        power(beta),
        range(a, beta, weights, job.taps) {
    scratch += tiling.width;
    const int64_t column = index % tiling.across * tiling.width;
    begin = index / tiling.across * tiling.runs * tiling.pitch + column;
    width = Min(tiling.width, tiling.pitch - column);
  }

  int64_t Begin(int64_t run) const { return begin + run * tiling.pitch; }
  int64_t End(int64_t run) const { return Min(Begin(run) + width, x.size); }

  // An element's index in the ring, minus its index in the array.
  int64_t RingOffset(int64_t run) const { return run * tiling.width - Begin(run); }

  // Whether a run is whole packs, whose windows load nothing from beyond the array.
  bool IsInterior(int64_t run) const {
    return width % kSize == 0 && Begin(run) >= tiling.before &&
           End(run) + tiling.after + kSize <= x.size;
  }

  // Writes y from `scales`, and saves those if asked to. Returns whether there is nothing to redo.
  NOINLINE bool WriteOutput(int64_t run, bool zeros_are_exact) const {
    const Array<T> x = this->x;
    const Array<T> y = out;
    const Array<F> saved = saved_scale;
    const Power<F> power = this->power;
    const ScaleRange<F> range = this->range;
    const int64_t end = End(run);
    const int64_t next = tiling.pitch;
    const F* scales = this->scales;
    bool is_done = true;
    for (int64_t i = Begin(run); i < end; i += kSize, scales += kSize) {
      Pack<F> scale = Load(scales);
      if (saved.data) saved.Put(i, end, scale, next);
      Pack<F> v = x.At(i);
      is_done &= range.ScreenInput(v, scale, zeros_are_exact);
      y.Put(i, end, v * power(scale), next);
    }
    return is_done;
  }

  // Fills the ring. With kGrads, adds to the gradients of beta and k.
  template <bool kGrads>
  NOINLINE void StoreTerms(int64_t run, Ring<F> ring, bool zeros_are_exact, double* sums) const {
    const Power<F> power = this->power;
    const ScaleRange<F> range = this->range;
    ConstantGrads<F> grads;
    ForEachPack(run, [&](int64_t slot, int64_t left, auto x, auto g, auto scale) ALWAYS_INLINE {
      if (__builtin_expect(left < kSize, 0)) g = Keep(FirstLanes<F>(left), g);
      range.ScreenCotangent(g, scale, zeros_are_exact);
      Pack<F> log2;
      const Pack<F> factor = power(scale, kGrads ? &log2 : nullptr);
      const Pack<F> term = BoostedTerm(x, g, scale, factor);
      Store(ring.direct + (slot & ring.wrap), g * factor);
      ring.Put(ring.terms, slot, term);
      if (kGrads) grads.Add(term, scale, log2);
    });
    if (kGrads) grads.AddTo(sums, beta);
  }

 private:
  // Calls body(index in the ring, elements left in the run, x, g, scale).
  template <class Body>
  INLINE void ForEachPack(int64_t run, Body body) const {
    const Array<T> x = this->x;
    const Array<T> g = this->g;
    const Array<F> saved = saved_scale;
    const int64_t end = End(run);
    const int64_t next = tiling.pitch;
    const int64_t offset = RingOffset(run);
    const F* scales = this->scales;
    for (int64_t i = Begin(run); i < end; i += kSize, scales += kSize) {
      g.Prefetch(i + next);
      if (saved.data) {  // otherwise the stage that computed the scale has fetched x
        saved.Prefetch(i + next);
        x.Prefetch(i + next);
      }
      body(i + offset, end - i, x.At(i), g.At(i), saved.data ? saved.At(i) : Load(scales));
    }
  }
};

}  // namespace
