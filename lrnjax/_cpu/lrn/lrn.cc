// LRN and divisive normalization in one pass over memory, for every layout.
//
// A task takes the array a run at a time (tiling.h). The backward pass computes each element's
// terms once, a few runs ahead of the output, into a ring that stays in the cache. It has two
// forms:
//
//   by sums   dx[i] = direct[i] - 2 a beta x[i] sum(direct[j] ratio[j])
//   by taps   dx[i] = direct[i] - 2 a beta sum(weight direct[j] (ratio[j] x[i]))
//
// with direct = g scale^-beta and ratio = x / scale. The first loads half as much, and sums a box
// one axis at a time. The second serves weights and the parameters' gradients. It also takes over
// when the first gives a value that is not finite, since only a product may have overflowed.
#include "lrn/task.h"
#include "lrn/window.h"

namespace {

template <class T, int kAxes>
class LrnPass {
  using F = Wide<T>;
  static constexpr int kSize = Pack<F>::kSize;
  static constexpr int kLanes = Pack<F>::kLanes;

 public:
  static lrnjax::Plan<LrnJob> MakePlan(const LrnJob& job) {
    const LrnTiling tiling(job);
    const int64_t window = Window<F, kAxes>::ScratchSize(job.axes);
    const int64_t weight_grads = job.weight_grads ? job.taps : 0;
    int64_t scratch = window + tiling.width;
    if (job.g) scratch += window + 2 * (tiling.ring_size + kSize) + weight_grads * kLanes;
    const int64_t sums = HasGrads(job) ? lrnjax::kConstants + weight_grads : 0;
    return {job.groups * tiling.tasks, scratch * int64_t{sizeof(F)}, RunTask, sums};
  }

 private:
  static bool HasGrads(const LrnJob& job) { return job.constant_grads || job.weight_grads; }

  // Sizes 2, 3 and 5, and 3 by 3, have unrolled stages, which give the same bits.
  static void RunTask(const LrnJob& job, int64_t index, void* memory, double* sums) {
    F* scratch = static_cast<F*>(memory);
    const LrnPass pass(job, LrnTiling(job), index, scratch);
    if constexpr (sizeof(F) == 4) {
      if (pass.UnrollsAs(1, 1)) return pass.Run<Reach<1, 1>>(scratch, sums);
      if constexpr (kAxes == 1) {
        if (pass.UnrollsAs(2, 2)) return pass.Run<Reach<2, 2>>(scratch, sums);
        if (pass.UnrollsAs(0, 1)) return pass.Run<Reach<0, 1>>(scratch, sums);
        if (pass.UnrollsAs(1, 0)) return pass.Run<Reach<1, 0>>(scratch, sums);
      }
    }
    pass.Run<AnyReach>(scratch, sums);
  }

  LrnPass(const LrnJob& job, const LrnTiling& tiling, int64_t index, F*& scratch)
      : job_(job),
        task_(job, tiling, index / tiling.tasks, index % tiling.tasks, scratch),
        window_(job.axes, /*mirrored=*/false, scratch) {}

  // Whether every axis has this reach. The unrolled stages also need no weights, and a above 0.
  bool UnrollsAs(int before, int after) const {
    for (int i = 0; i < kAxes; ++i) {
      if (job_.axes[i].before != before || job_.axes[i].after != after) return false;
    }
    return !job_.weights && task_.a > 0;
  }

  // Whether this run can take the unrolled stages, which neither check bounds nor make masks.
  template <class R>
  bool IsUnrolled(int64_t run, const Window<F, kAxes>& window) const {
    return R::kKnown && task_.IsInterior(run) && window.HasMasks(task_.Begin(run), task_.End(run));
  }

  template <class R>
  void Run(F* scratch, double* sums) const {
    if (!job_.g) return Forward<R>();
    const Window<F, kAxes> mirrored(job_.axes, /*mirrored=*/true, scratch);
    const int64_t size = task_.tiling.ring_size + kSize;
    const Ring<F> ring{scratch, scratch + size, task_.tiling.ring_size - 1};
    const int64_t done = CanGoBySums() ? BackwardBySums<R>(ring, mirrored) : 0;
    if (done < task_.tiling.runs) BackwardByTaps<R>(done, ring, mirrored, scratch + 2 * size, sums);
  }

  bool CanGoBySums() const {
    constexpr F kLeastA = 0x1p-40;  // a smaller one could underflow when divided by kBoost
    return !job_.weights && !HasGrads(job_) && task_.a > kLeastA;
  }

  template <class R>
  void Forward() const {
    const bool is_usual_power = UsualPower<F>::Fits(task_.beta, task_.k);
    for (int64_t run = 0; run < task_.tiling.runs; ++run) {
      if constexpr (R::kKnown) {
        if (is_usual_power && IsUnrolled<R>(run, window_)) {
          ForwardInOneLoop<R>(run);
          continue;
        }
      }
      ComputeScales<R>(run);
      task_.WriteOutput(run);
    }
  }

  // Returns the first run that got a value that is not finite, or the number of runs.
  template <class R>
  int64_t BackwardBySums(Ring<F> ring, const Window<F, kAxes>& mirrored) const {
    const LrnTiling& tiling = task_.tiling;
    // A ragged pack reads lanes that no run fills, and those must not look like an overflow.
    std::memset(ring.terms, 0, (tiling.ring_size + kSize) * sizeof(F));
    for (int64_t run = -tiling.behind; run < tiling.runs + tiling.ahead; ++run) {
      if (HasTerms(run)) {
        if (!job_.scale) ComputeScales<R>(run);
        task_.StoreProducts(run, ring);
      }
      const int64_t out = run - tiling.ahead;
      if (out < 0) continue;
      const bool is_finite = IsUnrolled<R>(out, mirrored)
                                 ? GradientBySums<R>(out, ring, mirrored)
                                 : GradientBySums<AnyReach>(out, ring, mirrored);
      if (!is_finite) return out;
    }
    return tiling.runs;
  }

  // Writes the runs from `first` on. `weight_sums` has a vector of partial sums for each weight.
  template <class R>
  void BackwardByTaps(int64_t first, Ring<F> ring, const Window<F, kAxes>& mirrored, F* weight_sums,
                      double* sums) const {
    const LrnTiling& tiling = task_.tiling;
    const int64_t runs_per_flush = Max(1, 64 * kSize / tiling.width);  // about 64 terms in a lane
    std::memset(ring.direct, 0, 2 * (tiling.ring_size + kSize) * sizeof(F));
    if (job_.weight_grads) std::memset(weight_sums, 0, job_.taps * kLanes * sizeof(F));
    for (int64_t run = first - tiling.behind; run < tiling.runs + tiling.ahead; ++run) {
      if (HasTerms(run)) {
        if (!job_.scale) ComputeScales<R>(run);
        const bool is_own = run >= 0 && run < tiling.runs;  // other tasks count the other runs
        job_.constant_grads&& is_own ? task_.template StoreRatios<true>(run, ring, sums)
                                     : task_.template StoreRatios<false>(run, ring, sums);
      }
      const int64_t out = run - tiling.ahead;
      if (out < first) continue;
      const ConstantGrads<F> grads = job_.weight_grads
                                         ? GradientByTaps<true>(out, ring, mirrored, weight_sums)
                                         : GradientByTaps<false>(out, ring, mirrored, weight_sums);
      if (job_.constant_grads) grads.AddTo(sums, task_.beta);
      if (job_.weight_grads && (tiling.runs - 1 - out) % runs_per_flush == 0) {
        FlushWeightSums(weight_sums, sums + lrnjax::kConstants);
      }
    }
  }

  void FlushWeightSums(F* weight_sums, double* grads) const {
    for (int64_t tap = 0; tap < job_.taps; ++tap) {
      grads[tap] -= task_.beta * SumOfLanes<F>(Read<Vector<F>>(weight_sums + tap * kLanes));
      Write(weight_sums + tap * kLanes, Vector<F>{});
    }
  }

  // Whether a run around the task's own is part of the array. Columns span their whole axis.
  bool HasTerms(int64_t run) const {
    return task_.tiling.by_columns ? run >= 0 && run < task_.tiling.runs : task_.Begin(run) >= 0;
  }

  // Elements between neighbours along the last windowed axis, in the array and in the ring.
  int64_t Stride() const { return job_.axes[kAxes - 1].stride; }
  int64_t RingStride() const { return task_.tiling.by_columns ? task_.tiling.width : Stride(); }

  // ComputeScales and WriteOutput in one, for the usual power. Each square root
  // starts an iteration before it is needed.
  template <class R>
  NOINLINE void ForwardInOneLoop(int64_t run) const {
    const Array<T> x = task_.x;
    const Array<T> y = task_.out;
    const Array<F> saved = task_.saved_scale;
    const int64_t stride = Stride();
    const int64_t begin = task_.Begin(run);
    const int64_t end = task_.End(run);
    const int64_t next = task_.tiling.pitch;
    const int64_t next_unread = task_.tiling.after + next;
    const F a = task_.a;
    const F k = task_.k;
    const auto load = [&](int64_t i) ALWAYS_INLINE { return Load(x.data + i); };
    const auto finish = [&](int64_t i, Pack<F> root) ALWAYS_INLINE {
      y.template Put<true>(i, end, load(i) * ThreeQuartersFromRoot(root), next);
    };
    Window<F, kAxes> window = window_;
    Pack<F> root = Splat<F>(1);
    window.Sweep(begin, end, [&](int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + next_unread);
      const Pack<F> scale = k + a * window.template Sum<R, /*kSquares=*/true>(i, stride, load);
      if (saved.data) saved.template Put<true>(i, end, scale, next);
      const Pack<F> previous_root = root;
      root = Root(scale);
      if (i > begin) finish(i - kSize, previous_root);
    });
    finish(end - kSize, root);
  }

  // Fills the task's `scales`.
  template <class R>
  void ComputeScales(int64_t run) const {
    if (job_.weights) return ScalesLoop<AnyReach, /*kWeights=*/true>(run);
    IsUnrolled<R>(run, window_) ? ScalesLoop<R, false>(run) : ScalesLoop<AnyReach, false>(run);
  }

  template <class R, bool kWeights>
  NOINLINE void ScalesLoop(int64_t run) const {
    const Array<T> x = task_.x;
    const int64_t stride = Stride();
    const int64_t next_unread = task_.tiling.after + task_.tiling.pitch;
    const F a = task_.a;
    const F k = task_.k;
    const F* weights = task_.weights;
    const bool a_is_zero = !R::kKnown && a == 0;
    const auto load = [&](int64_t i) ALWAYS_INLINE { return x.template At<R::kKnown>(i); };
    F* scales = task_.scales;
    Window<F, kAxes> window = window_;
    window.Sweep(task_.Begin(run), task_.End(run), [&](int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + next_unread);
      Pack<F> sum{};
      if constexpr (kWeights) {
        window.ForEachTap(i, stride, [&](int64_t tap, int64_t j, auto keep) ALWAYS_INLINE {
          const Pack<F> v = keep(load(j));
          sum = sum + weights[tap] * (v * v);
        });
      } else {
        sum = window.template Sum<R, /*kSquares=*/true>(i, stride, load);
        // 0 times squares that overflowed is still 0.
        if (__builtin_expect(a_is_zero, 0)) sum = Drop(sum == kInfinity<F>, sum);
      }
      Store(scales, k + a * sum);
      scales += kSize;
    });
  }

  // Writes dx, from what StoreProducts put in the ring. Returns whether its sums were all finite.
  template <class R>
  NOINLINE bool GradientBySums(int64_t run, Ring<F> ring, const Window<F, kAxes>& mirrored) const {
    const Array<T> x = task_.x;
    const Array<T> dx = task_.out;
    const int64_t end = task_.End(run);
    const int64_t next = task_.tiling.pitch;
    const int64_t offset = task_.RingOffset(run);
    const int64_t stride = RingStride();
    const F factor = -2 * task_.a * task_.beta / LrnTask<T>::kBoost;
    const auto term = [&](int64_t slot)
                          ALWAYS_INLINE { return Load(ring.terms + (slot & ring.wrap)); };
    Vector<F> total{};  // an infinity or a NaN in any term stays in it
    Window<F, kAxes> window = mirrored;
    window.Sweep(task_.Begin(run), end, [&](int64_t i) ALWAYS_INLINE {
      const Pack<F> sum =
          window.template Sum<typename R::Mirrored, /*kSquares=*/false>(i + offset, stride, term);
      const Pack<F> product = x.template At<R::kKnown>(i) * sum;
      const Pack<F> direct = Load(ring.direct + ((i + offset) & ring.wrap));
      dx.template Put<R::kKnown>(i, end, direct + product * factor, next);
      total += product.v[0] + product.v[1] + (product.v[2] + product.v[3]);
    });
    return __builtin_isfinite(SumOfLanes<F>(total));
  }

  // Writes dx, from what StoreRatios put in the ring. Returns the run's share of the gradient of a.
  // With kWeightGrads, adds its share of the weights' to `weight_sums`, without the factor -beta.
  template <bool kWeightGrads>
  NOINLINE ConstantGrads<F> GradientByTaps(int64_t run, Ring<F> ring,
                                           const Window<F, kAxes>& mirrored, F* weight_sums) const {
    const Array<T> x_array = task_.x;
    const Array<T> dx = task_.out;
    const int64_t end = task_.End(run);
    const int64_t next = task_.tiling.pitch;
    const int64_t offset = task_.RingOffset(run);
    const int64_t stride = RingStride();
    const int64_t last_tap = job_.taps - 1;
    const F factor = -2 * task_.a * task_.beta;
    const F* weights = task_.weights;
    ConstantGrads<F> grads;
    Window<F, kAxes> window = mirrored;
    window.Sweep(task_.Begin(run), end, [&](int64_t i) ALWAYS_INLINE {
      Pack<F> x = x_array.At(i);
      if (end - i < kSize) x = Keep(FirstLanes<F>(end - i), x);
      Pack<F> sum{};
      const auto add_tap = [&](int64_t mirrored_tap, int64_t j, auto keep) ALWAYS_INLINE {
        const int64_t tap = last_tap - mirrored_tap;
        const int64_t slot = j & ring.wrap;
        const Pack<F> term = keep(Load(ring.direct + slot) * (Load(ring.terms + slot) * x));
        sum = sum + (kWeightGrads || weights ? weights[tap] : 1) * term;
        if constexpr (kWeightGrads) {
          F* const of_tap = weight_sums + tap * kLanes;
          Write(of_tap, Read<Vector<F>>(of_tap) + Products(term, x));
        }
      };
      window.ForEachTap(i + offset, stride, add_tap);
      grads.of_a += Products(sum, x);
      const Pack<F> direct = Load(ring.direct + ((i + offset) & ring.wrap));
      // Without a factor, a neighbour that is not finite has no effect.
      dx.Put(i, end, factor == 0 ? direct : direct + factor * sum, next);
    });
    return grads;
  }

  const LrnJob& job_;
  const LrnTask<T> task_;
  const Window<F, kAxes> window_;
};

}  // namespace

namespace lrnjax::ISA {

Plan<LrnJob> PlanLrn(const LrnJob& job) {
  return WithType(job.type, [&](auto type) {
    using T = decltype(type);
    return job.axis_count == 1 ? LrnPass<T, 1>::MakePlan(job) : LrnPass<T, 2>::MakePlan(job);
  });
}

}  // namespace lrnjax::ISA
