// LRN and divisive normalization in one pass over memory, for every layout.
//
// A task takes the array a run at a time (tiling.h). The backward pass computes each element's
// terms once, a few runs ahead of the output, into a ring that stays in the cache. It has two
// forms:
//
//   by sums   dx[i] = direct[i] - 2 a beta x[i] sum(direct[j] ratio[j])
//   by taps   dx[i] = direct[i] - 2 a beta sum(weight direct[j] (ratio[j] x[i]))
//
// with direct = g scale^-beta and ratio = x / scale. The first loads half as much. The second
// serves weights and the parameters' gradients, and takes over if a product in the first overflows.
#include <cfenv>

#include "lrn/task.h"

namespace {

template <class T, int kAxes>
class Pass {
  using F = Wide<T>;
  static constexpr int kSize = Pack<F>::kSize, kLanes = Pack<F>::kLanes;
  static constexpr bool kHasPlain = sizeof(F) == 4;

 public:
  static lrnjax::Plan<Job> MakePlan(const Job& job) {
    const Tiling t(job);
    const int64_t window = Window<F, kAxes>::ScratchSize(job.axes);
    const int64_t taps = job.weight_grads ? Taps(job) : 0;
    const int64_t backward = job.g ? window + 2 * (t.ring + kSize) + taps * kLanes : 0;
    const int64_t bytes = (window + t.width + backward) * static_cast<int64_t>(sizeof(F));
    return {job.groups * t.tasks, bytes, Run, HasGrads(job) ? kGradWeights + taps : 0};
  }

 private:
  static bool HasGrads(const Job& job) { return job.constant_grads || job.weight_grads; }

  // Fast path: sizes 2, 3 and 5, and 3 by 3, have unrolled stages, which give the same bits.
  static void Run(const Job& job, int64_t index, void* memory, double* sums) {
    const Tiling t(job);
    F* scratch = static_cast<F*>(memory);
    const Pass pass(job, t, index, scratch);
    if constexpr (kHasPlain) {
      const Axis &first = job.axes[0], &last = job.axes[kAxes - 1];
      const auto is = [&](int before, int after) {
        return first.before == before && last.before == before && first.after == after &&
               last.after == after && pass.task_.a > 0 && !job.weights;
      };
      if (is(1, 1)) return pass.Run<Reach<1, 1>>(scratch, sums);
      if constexpr (kAxes == 1) {
        if (is(2, 2)) return pass.Run<Reach<2, 2>>(scratch, sums);
        if (is(0, 1)) return pass.Run<Reach<0, 1>>(scratch, sums);
        if (is(1, 0)) return pass.Run<Reach<1, 0>>(scratch, sums);
      }
    }
    pass.Run<AnyReach>(scratch, sums);
  }

  Pass(const Job& job, const Tiling& t, int64_t index, F*& scratch)
      : job_(job),
        task_(job, t, index / t.tasks, index % t.tasks, scratch),
        window_(job.axes, false, scratch) {}

  template <class R>
  void Run(F* scratch, double* sums) const {
    if (!job_.g) return Forward<R>();
    const Window<F, kAxes> mirrored(job_.axes, true, scratch);
    const int64_t size = task_.t.ring + kSize;
    const Ring<F> ring{scratch, scratch + size, task_.t.ring - 1};
    // Below this, `a` would underflow in the factor that undoes kBoost.
    const bool by_sums = !job_.weights && !HasGrads(job_) && task_.a > 0x1p-40;
    const int64_t done = by_sums ? BackwardBySums<R>(ring, mirrored) : 0;
    if (done < task_.t.runs) BackwardByTaps<R>(done, ring, mirrored, scratch + 2 * size, sums);
  }

  template <class R>
  void Forward() const {
    const bool fused = task_.beta == 0.75 && task_.k >= kLeast<F>;
    for (int64_t run = 0; run < task_.t.runs; ++run) {
      if constexpr (R::kKnown) {
        if (fused && IsUnrolled<R>(run, window_)) {
          FusedOutput<R>(run);
          continue;
        }
      }
      Scale<R>(run);
      task_.IsPlain(run) ? task_.template Output<kHasPlain>(run)
                         : task_.template Output<false>(run);
    }
  }

  // Returns how many runs it finished before a product overflowed.
  template <class R>
  int64_t BackwardBySums(Ring<F> ring, const Window<F, kAxes>& mirrored) const {
    const Tiling& t = task_.t;
    std::memset(ring.terms, 0, (t.ring + kSize) * sizeof(F));  // unused lanes must not overflow
    if (std::fetestexcept(FE_OVERFLOW)) std::feclearexcept(FE_OVERFLOW);
    int64_t done = 0;
    for (int64_t run = -t.behind; run < t.runs + t.ahead; ++run) {
      if (HasTerms(run)) {
        if (!job_.statistic) Scale<R>(run);
        task_.IsPlain(run) ? task_.template Terms<kHasPlain>(run, ring)
                           : task_.template Terms<false>(run, ring);
      }
      if (const int64_t out = run - t.ahead; out >= 0) {
        IsUnrolled<R>(out, mirrored) ? GradientBySums<R>(out, ring, mirrored)
                                     : GradientBySums<AnyReach>(out, ring, mirrored);
        if (out % 64 == 63 || out + 1 == t.runs) {
          if (std::fetestexcept(FE_OVERFLOW)) break;
          done = out + 1;
        }
      }
    }
    return done;
  }

  // `lanes` has a vector of partial sums for each weight's gradient.
  template <class R>
  void BackwardByTaps(int64_t first, Ring<F> ring, const Window<F, kAxes>& mirrored, F* lanes,
                      double* sums) const {
    const Tiling& t = task_.t;
    const int64_t taps = job_.weight_grads ? Taps(job_) : 0;
    const int64_t runs_per_sum = Max(1, 64 * kSize / t.width);  // a lane adds up about 64 terms
    std::memset(ring.direct, 0, (2 * (t.ring + kSize) + taps * kLanes) * sizeof(F));
    for (int64_t run = first - t.behind; run < t.runs + t.ahead; ++run) {
      if (HasTerms(run)) {
        if (!job_.statistic) Scale<R>(run);
        const bool grads = job_.constant_grads && run >= 0 && run < t.runs;  // not another task's
        task_.IsPlain(run) ? Ratios<kHasPlain>(run, ring, grads ? sums : nullptr)
                           : Ratios<false>(run, ring, grads ? sums : nullptr);
      }
      const int64_t out = run - t.ahead;
      if (out < first) continue;
      const double total = taps ? GradientByTaps<true>(out, ring, mirrored, lanes)
                                : GradientByTaps<false>(out, ring, mirrored, lanes);
      if (job_.constant_grads) sums[kGradA] -= task_.beta * total;
      if ((t.runs - 1 - out) % runs_per_sum != 0) continue;
      for (int64_t tap = 0; tap < taps; ++tap) {
        sums[kGradWeights + tap] -=
            task_.beta * SumOfLanes<F>(Read<Vector<F>>(lanes + tap * kLanes));
        Write(lanes + tap * kLanes, Vector<F>{});
      }
    }
  }

  bool HasTerms(int64_t run) const {
    return task_.t.by_columns ? run >= 0 && run < task_.t.runs : task_.Begin(run) >= 0;
  }

  template <class R>
  bool IsUnrolled(int64_t run, const Window<F, kAxes>& window) const {
    return R::kKnown && task_.IsPlain(run) && window.IsReady(task_.Begin(run), task_.End(run));
  }

  template <bool kPlain>
  void Ratios(int64_t run, Ring<F> ring, double* sums) const {
    sums ? task_.template Ratios<kPlain, true>(run, ring, sums)
         : task_.template Ratios<kPlain, false>(run, ring, sums);
  }

  int64_t Stride() const { return job_.axes[kAxes - 1].stride; }
  int64_t RingStride() const { return task_.t.by_columns ? task_.t.width : Stride(); }

  // Scale and Output in one, for beta 0.75. Each root is taken a round before it is needed.
  template <class R>
  NOINLINE void FusedOutput(int64_t run) const {
    const Array<T> x = task_.x, y = task_.out;
    const Array<F> saved = task_.saved;
    const int64_t stride = Stride(), begin = task_.Begin(run), end = task_.End(run);
    const int64_t next = task_.t.pitch, ahead = task_.t.after + next;
    const F a = task_.a, k = task_.k;
    const auto load = [&](int64_t i) ALWAYS_INLINE { return Load(x.data + i); };
    const auto finish = [&](int64_t i, Pack<F> root) ALWAYS_INLINE {
      y.template Put<true>(i, end, load(i) * FromRoot(root), next);
    };
    Window<F, kAxes> window = window_;
    Pack<F> root = Splat<F>(1);
    window.Sweep(begin, end, [&](int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + ahead);
      const Pack<F> scale = k + a * window.template Sum<R, true>(i, stride, load), last = root;
      if (saved.data) saved.template Put<true>(i, end, scale, next);
      root = Root(scale);
      if (i > begin) finish(i - kSize, last);
    });
    finish(end - kSize, root);
  }

  // Fills the task's `scales`.
  template <class R>
  void Scale(int64_t run) const {
    if (IsUnrolled<R>(run, window_)) return Scale<R, false, true>(run);
    if (task_.IsInside(run)) {
      job_.weights ? Scale<AnyReach, true, true>(run) : Scale<AnyReach, false, true>(run);
    } else {
      job_.weights ? Scale<AnyReach, true, false>(run) : Scale<AnyReach, false, false>(run);
    }
  }

  template <class R, bool kWeights, bool kInside>
  NOINLINE void Scale(int64_t run) const {
    const Array<T> x = task_.x;
    const int64_t stride = Stride(), next = task_.t.after + task_.t.pitch;
    const F a = task_.a, k = task_.k, *weights = task_.weights;
    const bool a_is_zero = !R::kKnown && a == 0;
    const auto load = [&](int64_t i) ALWAYS_INLINE { return x.template At<kInside>(i); };
    F* scales = task_.scales;
    Window<F, kAxes> window = window_;
    window.Sweep(task_.Begin(run), task_.End(run), [&](int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + next);
      Pack<F> sum{};
      if constexpr (kWeights) {
        window.ForEachTap(i, stride, [&](int64_t tap, int64_t j, auto keep) ALWAYS_INLINE {
          const Pack<F> v = keep(load(j));
          sum = sum + weights[tap] * (v * v);
        });
      } else {
        sum = window.template Sum<R, true>(i, stride, load);
        if (__builtin_expect(a_is_zero, 0)) sum = Drop(sum == kInfinity<F>, sum);
      }
      Store(scales, k + a * sum);
      scales += kSize;
    });
  }

  // dx, from what Task::Terms put in the ring.
  template <class R>
  NOINLINE void GradientBySums(int64_t run, Ring<F> ring, const Window<F, kAxes>& mirrored) const {
    const Array<T> x = task_.x, dx = task_.out;
    const int64_t end = task_.End(run), next = task_.t.pitch, offset = task_.RingOffset(run);
    const int64_t stride = RingStride();
    const F factor = -2 * task_.a * task_.beta / Task<T>::kBoost;
    const auto term = [&](int64_t slot)
                          ALWAYS_INLINE { return Load(ring.terms + (slot & ring.wrap)); };
    Window<F, kAxes> window = mirrored;
    window.Sweep(task_.Begin(run), end, [&](int64_t i) ALWAYS_INLINE {
      const auto sum = window.template Sum<typename R::Mirrored, false>(i + offset, stride, term);
      const Pack<F> direct = Load(ring.direct + ((i + offset) & ring.wrap));
      const Pack<F> through_scale = x.template At<R::kKnown>(i) * sum * factor;
      dx.template Put<R::kKnown>(i, end, direct + through_scale, next);
    });
  }

  // dx, from what Task::Ratios put in the ring. But for a factor of -beta, it returns the run's
  // share of the gradient of `a`, and with kWeightGrads adds those of the weights to `lanes`.
  template <bool kWeightGrads>
  NOINLINE double GradientByTaps(int64_t run, Ring<F> ring, const Window<F, kAxes>& mirrored,
                                 F* lanes) const {
    const Array<T> xs = task_.x, dx = task_.out;
    const int64_t end = task_.End(run), next = task_.t.pitch, offset = task_.RingOffset(run);
    const int64_t stride = RingStride(), last = Taps(job_) - 1;
    const F factor = -2 * task_.a * task_.beta, *weights = task_.weights;
    Vector<F> total{};
    Window<F, kAxes> window = mirrored;
    window.Sweep(task_.Begin(run), end, [&](int64_t i) ALWAYS_INLINE {
      Pack<F> x = xs.At(i), sum{};
      if (end - i < kSize) x = Keep(Load(kFirstLanes<F>.Get(end - i)), x);
      window.ForEachTap(
          i + offset, stride, [&](int64_t mirrored_tap, int64_t j, auto keep) ALWAYS_INLINE {
            const int64_t tap = last - mirrored_tap, slot = j & ring.wrap;
            const Pack<F> term = keep(Load(ring.direct + slot) * (Load(ring.terms + slot) * x));
            sum = sum + (kWeightGrads || weights ? weights[tap] : 1) * term;
            if constexpr (kWeightGrads) {
              Write(lanes + tap * kLanes,
                    Read<Vector<F>>(lanes + tap * kLanes) + Products(term, x));
            }
          });
      total += Products(sum, x);
      const Pack<F> direct = Load(ring.direct + ((i + offset) & ring.wrap));
      dx.Put(i, end, factor == 0 ? direct : direct + factor * sum, next);
    });
    return SumOfLanes<F>(total);
  }

  const Job& job_;
  const Task<T> task_;
  const Window<F, kAxes> window_;
};

}  // namespace

namespace lrnjax::ISA {

Plan<LrnJob> PlanLrn(const LrnJob& job) {
  return WithType(job.type, [&](auto type) {
    using T = decltype(type);
    return job.axis_count == 1 ? Pass<T, 1>::MakePlan(job) : Pass<T, 2>::MakePlan(job);
  });
}

}  // namespace lrnjax::ISA
