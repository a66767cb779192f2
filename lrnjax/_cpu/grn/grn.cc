// Global response normalization. Each direction reads an image twice: once for each channel's sums
// over space, and again, from the cache if it fits, to write the result. Between the two passes
// the sums become a few factors for each channel. _ops/grn/xla.py has the formulas.
#include "grn/grn.h"

#include "grn/layouts.h"

namespace {

using lrnjax::GrnJob;

constexpr int64_t kWidestPack = 64;  // in any type and instruction set
constexpr int kScratchVectors = 4;

INLINE int64_t Padded(int64_t channels) { return (channels / kWidestPack + 2) * kWidestPack; }

// One image's arrays with a value for each channel.
template <class F>
struct Channels {
  static constexpr int kSize = Pack<F>::kSize;
  static constexpr F kHuge = sizeof(F) == 4 ? 0x1p80 : 0x1p640;  // of a sum of squares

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

  // Where the squares may have overflowed or underflowed, sets a power of two to multiply x by.
  // Returns whether there is such a channel.
  static NOINLINE bool Rescale(Range range, const F* sums, F* factors) {
    bool any = false;
    for (int64_t c = range.first; c < range.last; ++c) {
      if (sums[c] < 1 / kHuge || sums[c] > kHuge) {
        factors[c] = sums[c] < 1 ? kHuge : 1 / kHuge;
        any = true;
      }
    }
    return any;
  }

  NOINLINE void SetNorms(Range range, const F* sums, const F* factors) const {
    for (int64_t c = range.first; c < range.last; c += kSize) {
      norms.Put(c, range.last, Sqrt(Load(sums + c)) / Load(factors + c), 0);
    }
  }

  NOINLINE F Divisor() const {
    Pack<F> total{};
    for (int64_t c = 0; c < count; c += kSize) total = total + norms.At(c);
    const F divisor = Total(total) / count + epsilon;
    return divisor == 0 ? 1 : divisor;
  }

  NOINLINE void ForwardFactors(Range range, F* gains, F* offsets) const {
    const F divisor = Divisor();
    for (int64_t c = range.first; c < range.last; c += kSize) {
      Store(gains + c, 1 + gamma.At(c) * (norms.At(c) / divisor));
      Store(offsets + c, beta.At(c));
    }
  }

  NOINLINE void BackwardFactors(Range range, F* gains, F* inverses, F* norm_grads) const {
    const F divisor = Divisor();
    Pack<F> total{};
    for (int64_t c = 0; c < count; c += kSize) {
      total = total + gamma.At(c) * sum_gx.At(c) * (norms.At(c) / divisor);
    }
    const F mean = Total(total) / count;
    for (int64_t c = range.first; c < range.last; c += kSize) {
      const Pack<F> norm = norms.At(c), scale = gamma.At(c);
      Store(gains + c, 1 + scale * (norm / divisor));
      Store(inverses + c, Drop(norm == 0, 1 / norm));
      Store(norm_grads + c, Drop(norm == 0, (scale * sum_gx.At(c) - mean) / divisor));
    }
  }
};

template <class T, class Layout>
struct Image {
  using F = Wide<T>;
  using Place = typename Layout::Place;

  Layout layout;
  Array<T> x, g, out;
  Array<F> mask;
  Channels<F> channels;
  F* scratch[kScratchVectors];

  Image(const GrnJob& job, int64_t image, void* memory)
      : layout{job.channels, job.positions},
        x(job.x, image, job.channels * job.positions),
        g(job.g, image, x.size),
        out(job.out, image, x.size),
        mask(job.mask, image, job.positions),
        channels(job, image) {
    for (int k = 0; k < kScratchVectors; ++k) {
      scratch[k] = static_cast<F*>(memory) + k * Padded(job.channels);
    }
  }

  // Into the second-level cache, which can wait for more lines at once than the first can.
  INLINE void Prefetch(const Array<T>& array, Place at) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(array.data + at.i);
    for (unsigned byte = 0; byte < Pack<F>::kSize * sizeof(T); byte += 64) {
      const uintptr_t line = address + layout.ahead * sizeof(T) + byte;
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
  }

  INLINE void Put(Place at, Pack<F> result) const {
    Prefetch(out, at);
    out.Put(at.i, at.end, result, 0);
  }

  // x where it counts towards the norm, and 0 elsewhere.
  INLINE Pack<F> Counted(Place at) const {
    const Pack<F> v = x.At(at.i);
    return mask.data ? Keep(at.Counts(mask), v) : v;
  }

  // The methods work on a copy of the image, whose fields no store can change.
  static NOINLINE void SumSquares(const Image self, Range range, F* sums, const F* factors) {
    self.layout.Sum(range, {sums}, self.scratch + 2, [&](Place at) ALWAYS_INLINE {
      self.Prefetch(self.x, at);
      const Pack<F> v = self.Counted(at) * at.Of(factors);
      return Terms<F, 1>{{v * v}};
    });
  }

  void ForwardSums(Range range) const {
    F *sums = scratch[0], *factors = scratch[1];
    for (int64_t c = range.first; c < range.last; c += Pack<F>::kSize) {
      Store(sums + c, Pack<F>{}), Store(factors + c, Splat<F>(1));
    }
    SumSquares(*this, range, sums, factors);
    if (channels.Rescale(range, sums, factors)) SumSquares(*this, range, sums, factors);
    channels.SetNorms(range, sums, factors);
  }

  static NOINLINE void Forward(const Image self, Range range) {
    F *gains = self.scratch[0], *offsets = self.scratch[1];
    self.channels.ForwardFactors(range, gains, offsets);
    self.layout.ForPacks(range, [&](Place at) ALWAYS_INLINE {
      self.Put(at, self.x.At(at.i) * at.Of(gains) + at.Of(offsets));
    });
  }

  static NOINLINE void BackwardSums(const Image self, Range range) {
    F *sum_gx = self.scratch[0], *sum_g = self.scratch[1];
    self.layout.Sum(range, {sum_gx, sum_g}, self.scratch + 2, [&](Place at) ALWAYS_INLINE {
      self.Prefetch(self.x, at), self.Prefetch(self.g, at);
      Pack<F> v = self.x.At(at.i);
      if (self.mask.data) v = Keep(at.Counts(self.mask) | (v - v == 0), v);  // or it is finite
      const Pack<F> cotangent = self.g.At(at.i);
      return Terms<F, 2>{{cotangent * v, cotangent}};
    });
    const size_t bytes = (range.last - range.first) * sizeof(F);
    std::memcpy(self.channels.sum_gx.data + range.first, sum_gx + range.first, bytes);
    std::memcpy(self.channels.sum_g.data + range.first, sum_g + range.first, bytes);
  }

  static NOINLINE void Backward(const Image self, Range range) {
    F *gains = self.scratch[0], *inverses = self.scratch[1], *norm_grads = self.scratch[2];
    self.channels.BackwardFactors(range, gains, inverses, norm_grads);
    self.layout.ForPacks(range, [&](Place at) ALWAYS_INLINE {
      const Pack<F> through_norm = self.Counted(at) * at.Of(inverses) * at.Of(norm_grads);
      self.Put(at, self.g.At(at.i) * at.Of(gains) + through_norm);
    });
  }
};

// How many of an image's channels a task takes.
int64_t TaskChannels(const GrnJob& job) {
  if (job.sum && job.write) return job.channels;
  // Parts of a position's channels are whole packs, and as long as can be.
  if (job.channels_last) return CeilDiv(job.channels, job.threads * kWidestPack) * kWidestPack;
  return CeilDiv(job.channels, 4 * job.threads);
}

template <class T, class Layout>
void Run(const GrnJob& job, int64_t task, void* scratch, double*) {
  const int64_t width = TaskChannels(job), parts = CeilDiv(job.channels, width);
  const Range range{task % parts * width, Min(job.channels, (task % parts + 1) * width)};
  const Image<T, Layout> image(job, task / parts, scratch);
  if (job.sum) job.g ? image.BackwardSums(image, range) : image.ForwardSums(range);
  if (job.write) job.g ? image.Backward(image, range) : image.Forward(image, range);
}

}  // namespace

namespace lrnjax::ISA {

Plan<GrnJob> PlanGrn(const GrnJob& job) {
  return WithType(job.type, [&](auto type) {
    using T = decltype(type);
    using F = Wide<T>;
    return Plan<GrnJob>{job.images * CeilDiv(job.channels, TaskChannels(job)),
                        kScratchVectors * Padded(job.channels) * int64_t{sizeof(F)},
                        job.channels_last ? Run<T, ChannelsLast<F>> : Run<T, ChannelsFirst<F>>};
  });
}

}  // namespace lrnjax::ISA
