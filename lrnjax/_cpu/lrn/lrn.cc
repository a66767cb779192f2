// LRN and divisive normalization in one pass over memory, for every layout.
//
// A task takes the array a run at a time (tiling.h). The backward pass computes each element's
// terms once, a few runs ahead of the output, into a ring that stays in the cache:
//
//   direct = g scale^-beta
//   term   = direct x / scale
//   dx[i]  = direct[i] - 2 a beta x[i] sum(weight term[j]), over the j whose windows hold i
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
    return {job.groups * tiling.tasks, scratch * int64_t{sizeof(F)}, RunTask, SumCount(job)};
  }

 private:
  static int64_t SumCount(const LrnJob& job) {
    if (job.weight_grads) return lrnjax::kConstants + job.taps;
    return job.constant_grads ? lrnjax::kConstants : 0;
  }

  // Sizes 2, 3 and 5, and 3 by 3, have unrolled stages, which give the same bits.
  static void RunTask(const LrnJob& job, int64_t index, void* memory, double* sums) {
    F* scratch = static_cast<F*>(memory);
    LrnPass pass(job, LrnTiling(job), index, scratch);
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
        group_(index / tiling.tasks),
        task_(job, tiling, group_, index % tiling.tasks, scratch),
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
  void Run(F* scratch, double* sums) {
    const bool is_done = job_.g ? Backward<R>(scratch, sums) : Forward<R>();
    if (is_done && AreFinite(sums, SumCount(job_))) return;
    const lrnjax::Runs runs{task_.begin, task_.width, task_.tiling.pitch, task_.tiling.runs};
    lrnjax::RedoLrn(job_, group_, runs, sums);
  }

  // Returns whether there is nothing to redo, as do the stages that write a result.
  template <class R>
  bool Forward() {
    const bool is_usual = task_.beta == UsualPower<F>::kBeta && task_.range.Contains(task_.k);
    bool is_done = true;
    StartWatching(0);
    for (int64_t run = 0; run < task_.tiling.runs; ++run) {
      if constexpr (R::kKnown) {
        if (is_usual && IsUnrolled<R>(run, window_) && ForwardInOneLoop<R>(run)) continue;
      }
      ComputeScales<R>(run);
      Watch(run);
      is_done &= task_.WriteOutput(run, zeros_are_exact_);
    }
    return is_done;
  }

  template <class R>
  bool Backward(F* scratch, double* sums) {
    const LrnTiling& tiling = task_.tiling;
    const Window<F, kAxes> mirrored(job_.axes, /*mirrored=*/true, scratch);
    const int64_t size = tiling.ring_size + kSize;
    const Ring<F> ring{scratch, scratch + size, tiling.ring_size - 1};
    F* const weight_sums = scratch + 2 * size;  // a vector of partial sums for each weight
    const int64_t runs_per_flush = Max(1, 64 * kSize / tiling.width);  // about 64 terms in a lane
    // A ragged pack reads lanes that no run fills, and those must not look like an overflow.
    std::memset(ring.terms, 0, size * sizeof(F));
    if (job_.weight_grads) std::memset(weight_sums, 0, job_.taps * kLanes * sizeof(F));

    bool is_done = true;
    StartWatching(-tiling.behind);
    for (int64_t run = -tiling.behind; run < tiling.runs + tiling.ahead; ++run) {
      Watch(run);
      if (HasTerms(run)) StoreTerms<R>(run, ring, sums);
      const int64_t out = run - tiling.ahead;
      if (out < 0) continue;
      const ConstantGrads<F> grads = WriteGradient<R>(out, ring, mirrored, weight_sums);
      // A term or a product that is not finite shows in the gradient of a.
      is_done &= __builtin_isfinite(SumOfLanes<F>(grads.of_a));
      if (job_.constant_grads) grads.AddTo(sums, task_.beta);
      if (job_.weight_grads && (tiling.runs - 1 - out) % runs_per_flush == 0) {
        FlushWeightSums(weight_sums, sums + lrnjax::kConstants);
      }
    }
    return is_done;
  }

  // Only with k = 0 can a scale be 0. It is exact until the task meets an x that could vanish, so
  // each run watches the elements that its windows are the first to hold.
  void StartWatching(int64_t first_run) {
    zeros_are_exact_ = task_.k == 0;
    const int64_t span = CeilDiv(task_.tiling.before + task_.tiling.after, task_.tiling.pitch);
    for (int64_t run = first_run - span; run < first_run; ++run) Watch(run);
  }
  void Watch(int64_t run) {
    const int64_t begin = task_.Begin(run) + task_.tiling.after;
    if (zeros_are_exact_)
      zeros_are_exact_ = task_.range.KeepsAll(task_.x, begin, begin + task_.width);
  }

  template <class R>
  void StoreTerms(int64_t run, Ring<F> ring, double* sums) const {
    if (!job_.scale) ComputeScales<R>(run);
    const bool is_own = run >= 0 && run < task_.tiling.runs;  // other tasks count the other runs
    if (job_.constant_grads && is_own) {
      task_.template StoreTerms<true>(run, ring, zeros_are_exact_, sums);
    } else {
      task_.template StoreTerms<false>(run, ring, zeros_are_exact_, sums);
    }
  }

  // Writes dx from the ring. Returns the run's share of the gradient of a.
  template <class R>
  ConstantGrads<F> WriteGradient(int64_t run, Ring<F> ring, const Window<F, kAxes>& mirrored,
                                 F* weight_sums) const {
    if (job_.weight_grads) return GradientByTaps<true>(run, ring, mirrored, weight_sums);
    if (job_.weights) return GradientByTaps<false>(run, ring, mirrored, weight_sums);
    if (IsUnrolled<R>(run, mirrored)) return GradientBySums<R>(run, ring, mirrored);
    return GradientBySums<AnyReach>(run, ring, mirrored);
  }

  void FlushWeightSums(F* weight_sums, double* grads) const {
    for (int64_t tap = 0; tap < job_.taps; ++tap) {
      const double sum = SumOfLanes<F>(Read<Vector<F>>(weight_sums + tap * kLanes));
      grads[tap] -= task_.a * task_.beta * sum / kBoost<F>;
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

  // ComputeScales and WriteOutput in one, for the usual power. Each square root starts an iteration
  // before it is needed. Returns whether the scales were in range; if not, the results are wrong.
  template <class R>
  NOINLINE bool ForwardInOneLoop(int64_t run) const {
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
    Vector<F> total{};  // no scale is below k, so this bounds them all
    window.Sweep(begin, end, [&](int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + next_unread);
      const Pack<F> scale = k + a * window.template Sum<R, /*kSquares=*/true>(i, stride, load);
      if (saved.data) saved.template Put<true>(i, end, scale, next);
      total += scale.v[0] + scale.v[1] + (scale.v[2] + scale.v[3]);
      const Pack<F> previous_root = root;
      root = Root(scale);
      if (i > begin) finish(i - kSize, previous_root);
    });
    finish(end - kSize, root);
    return task_.range.Contains(SumOfLanes<F>(total));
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
      }
      Store(scales, k + a * sum);
      scales += kSize;
    });
  }

  // Without weights, a box is summed one axis at a time.
  template <class R>
  NOINLINE ConstantGrads<F> GradientBySums(int64_t run, Ring<F> ring,
                                           const Window<F, kAxes>& mirrored) const {
    const int64_t stride = RingStride();
    const auto term = [&](int64_t slot)
                          ALWAYS_INLINE { return Load(ring.terms + (slot & ring.wrap)); };
    const auto sum = [&](auto& window, int64_t slot, Pack<F>) ALWAYS_INLINE {
      return window.template Sum<typename R::Mirrored, /*kSquares=*/false>(slot, stride, term);
    };
    return GradientLoop<R::kKnown>(run, ring, mirrored, sum);
  }

  // With kWeightGrads, adds the run's share of the weights' gradients to `weight_sums`.
  template <bool kWeightGrads>
  NOINLINE ConstantGrads<F> GradientByTaps(int64_t run, Ring<F> ring,
                                           const Window<F, kAxes>& mirrored, F* weight_sums) const {
    const int64_t stride = RingStride();
    const int64_t last_tap = job_.taps - 1;
    const F* weights = task_.weights;
    const auto weighted_sum = [&](auto& window, int64_t slot, Pack<F> x) ALWAYS_INLINE {
      Pack<F> sum{};
      const auto add_tap = [&](int64_t mirrored_tap, int64_t j, auto keep) ALWAYS_INLINE {
        const int64_t tap = last_tap - mirrored_tap;
        const Pack<F> term = keep(Load(ring.terms + (j & ring.wrap)));
        sum = sum + weights[tap] * term;
        if constexpr (kWeightGrads) {
          F* const of_tap = weight_sums + tap * kLanes;
          Write(of_tap, Read<Vector<F>>(of_tap) + Products(term * x, x));
        }
      };
      window.ForEachTap(slot, stride, add_tap);
      return sum;
    };
    return GradientLoop</*kWhole=*/false>(run, ring, mirrored, weighted_sum);
  }

  // sum_of_terms(window, index in the ring, x) gives the sum in the formula for dx.
  template <bool kWhole, class Function>
  INLINE ConstantGrads<F> GradientLoop(int64_t run, Ring<F> ring, Window<F, kAxes> window,
                                       Function sum_of_terms) const {
    const Array<T> x_array = task_.x;
    const Array<T> dx = task_.out;
    const int64_t end = task_.End(run);
    const int64_t next = task_.tiling.pitch;
    const int64_t offset = task_.RingOffset(run);
    const F factor = -2 * task_.a * task_.beta / kBoost<F>;
    Vector<F> of_a{};
    window.Sweep(task_.Begin(run), end, [&](int64_t i) ALWAYS_INLINE {
      Pack<F> x = x_array.template At<kWhole>(i);
      if (!kWhole && end - i < kSize) x = Keep(FirstLanes<F>(end - i), x);
      const Pack<F> product = x * sum_of_terms(window, i + offset, x);
      const Pack<F> direct = Load(ring.direct + ((i + offset) & ring.wrap));
      dx.template Put<kWhole>(i, end, direct + product * factor, next);
      of_a += Products(product, x);
    });
    return {of_a};
  }

  const LrnJob& job_;
  const int64_t group_;
  const LrnTask<T> task_;
  const Window<F, kAxes> window_;
  bool zeros_are_exact_ = false;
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
