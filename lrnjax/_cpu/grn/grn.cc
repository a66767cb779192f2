// Global response normalization. Each direction reads an image twice: once for each channel's sums
// over space, and again, from the cache if it fits, to write the result. Between the two passes
// the sums become a few factors for each channel. _ops/grn/xla.py has the formulas.
#include "grn/channels.h"
#include "grn/layouts.h"

namespace {

using lrnjax::GrnPasses;

constexpr int kScratchArrays = 5;  // each with a value for each channel

INLINE int64_t Padded(int64_t channels) { return (channels / kWidestPack + 2) * kWidestPack; }

// The passes are static and take a copy of the image, so that stores cannot force reloads.
template <class T, class Layout>
struct GrnImage {
  using F = Wide<T>;
  using Place = typename Layout::Place;

  Layout layout;
  Array<T> x, g, out;
  Array<F> mask;
  Channels<F> channels;
  F* scratch[kScratchArrays];
  F* boosted_sum_gx;  // times kBoost

  GrnImage(const GrnJob& job, int64_t image, void* memory)
      : layout{job.channels, job.positions},
        x(job.x, image, job.channels * job.positions),
        g(job.g, image, x.size),
        out(job.out, image, x.size),
        mask(job.mask, image, job.positions),
        channels(job, image) {
    for (int i = 0; i < kScratchArrays; ++i) {
      scratch[i] = static_cast<F*>(memory) + i * Padded(job.channels);
    }
    F* const shared = Array<F>(job.boosted_sum_gx, image, job.channels).data;
    boosted_sum_gx = shared ? shared : scratch[kScratchArrays - 1];
  }

  INLINE void Prefetch(const Array<T>& array, Place at) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(array.data + at.i);
    for (unsigned byte = 0; byte < Pack<F>::kSize * sizeof(T); byte += lrnjax::kCacheLine) {
      const uintptr_t line = address + layout.ahead * sizeof(T) + byte;
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, kToL2);
    }
  }

  INLINE void Put(Place at, Pack<F> result) const {
    Prefetch(out, at);
    out.Put(at.i, at.end, result, 0);
  }

  // x where it counts towards the norm, and 0 elsewhere.
  INLINE Pack<F> Counted(Place at) const {
    const Pack<F> v = x.At(at.i);
    return mask.data ? Keep(at.IsUnmasked(mask), v) : v;
  }

  static NOINLINE void SumSquares(const GrnImage self, Range range, F* sums, const F* factors) {
    self.layout.Sum(range, {sums}, self.scratch + 2, [&](Place at) ALWAYS_INLINE {
      self.Prefetch(self.x, at);
      const Pack<F> v = self.Counted(at) * at.Of(factors);
      return Terms<F, 1>{{v * v}};
    });
  }

  static void ForwardSums(const GrnImage self, Range range) {
    F* const sums = self.scratch[0];
    F* const factors = self.scratch[1];
    for (int64_t c = range.begin; c < range.end; c += Pack<F>::kSize) {
      Store(sums + c, Pack<F>{});
      Store(factors + c, Splat<F>(1));
    }
    SumSquares(self, range, sums, factors);
    if (self.channels.SetRescaleFactors(range, sums, factors)) {
      SumSquares(self, range, sums, factors);
    }
    self.channels.SetNorms(range, sums, factors);
  }

  // This and Backward return false, and write nothing, if the image needs the slow path.
  static NOINLINE bool Forward(const GrnImage self, Range range) {
    F* const gains = self.scratch[0];
    F* const offsets = self.scratch[1];
    if (!self.channels.ForwardFactors(range, gains, offsets)) return false;
    self.layout.ForPacks(range, [&](Place at) ALWAYS_INLINE {
      self.Put(at, self.x.At(at.i) * at.Of(gains) + at.Of(offsets));
    });
    return true;
  }

  static NOINLINE void BackwardSums(const GrnImage self, Range range) {
    F* const sum_gx = self.scratch[0];
    F* const sum_g = self.scratch[1];
    self.layout.Sum(range, {sum_gx, sum_g}, self.scratch + 2, [&](Place at) ALWAYS_INLINE {
      self.Prefetch(self.x, at);
      self.Prefetch(self.g, at);
      Pack<F> v = self.x.At(at.i);
      // A masked NaN or infinity would spoil every gradient, even where g is 0.
      if (self.mask.data) v = Keep(at.IsUnmasked(self.mask) | (v - v == 0), v);
      const Pack<F> cotangent = self.g.At(at.i);
      return Terms<F, 2>{{cotangent * (v * kBoost<F>), cotangent}};
    });
    const Array<F> boosted(self.boosted_sum_gx, 0, self.channels.count);
    for (int64_t c = range.begin; c < range.end; c += Pack<F>::kSize) {
      boosted.Put(c, range.end, Load(sum_gx + c), 0);
      self.channels.sum_gx.Put(c, range.end, Load(sum_gx + c) * (1 / kBoost<F>), 0);
      self.channels.sum_g.Put(c, range.end, Load(sum_g + c), 0);
    }
  }

  static NOINLINE bool Backward(const GrnImage self, Range range) {
    F* const gains = self.scratch[0];
    F* const firsts = self.scratch[1];
    F* const seconds = self.scratch[2];
    const Array<F> boosted(self.boosted_sum_gx, 0, self.channels.count);
    if (!self.channels.BackwardFactors(range, boosted, gains, firsts, seconds)) return false;
    self.layout.ForPacks(range, [&](Place at) ALWAYS_INLINE {
      const Pack<F> through_norm = self.Counted(at) * at.Of(firsts) * at.Of(seconds);
      self.Put(at, self.g.At(at.i) * at.Of(gains) + through_norm);
    });
    return true;
  }
};

// How many of an image's channels a task takes.
int64_t TaskChannels(const GrnJob& job) {
  if (job.passes == GrnPasses::kBoth) return job.channels;
  // With the channels last, give each thread one long piece of every position, in whole packs.
  if (job.channels_last) return CeilDiv(job.channels, job.threads * kWidestPack) * kWidestPack;
  return CeilDiv(job.channels, 4 * job.threads);
}

template <class T, class Layout>
void RunTask(const GrnJob& job, int64_t task, void* scratch, double*) {
  using Passes = GrnImage<T, Layout>;
  const int64_t width = TaskChannels(job);
  const int64_t parts = CeilDiv(job.channels, width);
  const Range range{task % parts * width, Min(job.channels, (task % parts + 1) * width)};
  const GrnImage<T, Layout> image(job, task / parts, scratch);
  if (job.passes != GrnPasses::kResult) {
    job.g ? Passes::BackwardSums(image, range) : Passes::ForwardSums(image, range);
  }
  if (job.passes != GrnPasses::kSums) {
    const bool is_done = job.g ? Passes::Backward(image, range) : Passes::Forward(image, range);
    if (!is_done) lrnjax::RedoGrn(job, task / parts, range.begin, range.end);
  }
}

}  // namespace

namespace lrnjax::ISA {

Plan<GrnJob> PlanGrn(const GrnJob& job) {
  return WithType(job.type, [&](auto type) {
    using T = decltype(type);
    using F = Wide<T>;
    return Plan<GrnJob>{
        job.images * CeilDiv(job.channels, TaskChannels(job)),
        kScratchArrays * Padded(job.channels) * int64_t{sizeof(F)},
        job.channels_last ? RunTask<T, ChannelsLast<F>> : RunTask<T, ChannelsFirst<F>>};
  });
}

}  // namespace lrnjax::ISA
