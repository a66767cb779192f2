// L2 normalization: a sum over the axis, then a second pass while the same data is in the cache.
#include "l2/l2.h"

#include "l2/lines.h"
#include "range.h"

namespace {

using lrnjax::L2Job;

template <class T>
struct L2Task {
  using F = Wide<T>;

  Array<T> x, g, out;
  Array<F> norms;
  F epsilon;  // NaN if it is above every ordinary norm
  F slope_at_zero;
  int64_t task_end;

  // 1 / max(norm, epsilon), or NaN unless both are ordinary.
  template <class V>
  INLINE V Inverse(V norm) const {
    const V divisor = Select(norm > epsilon, norm, V{} + epsilon);
    return Select(IsOrdinaryNorm<F>(norm), 1 / divisor, V{} + kNaN<F>);
  }

  // Each pass returns whether there is nothing to redo.
  template <class Lines>
  INLINE bool Forward(const Lines& lines) const {
    using V = typename Lines::Value;
    auto sums = lines.Take(0);
    auto inverses = lines.Take(1);
    lines.Sum(sums, [&](int64_t, int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + lines.Ahead());
      const Pack<F> v = x.At(i);
      return v * v;
    });
    bool is_done = true;
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      const V norm = Sqrt(sums[slot]);
      if (norms.data) lines.Set(norms, line, norm);
      inverses[slot] = Inverse(norm);
      is_done &= All(inverses[slot] > 0);
    });
    if (__builtin_expect(!is_done, 0)) is_done = SpareZeros(lines, inverses);
    lines.ForPacks(task_end, [&](int64_t slot, int64_t i, int64_t end) ALWAYS_INLINE {
      out.Put(i, end, x.At(i) * inverses[slot], lines.Ahead());
    });
    return is_done;
  }

  // Keeps lines of zeros, as after a ReLU, off the slow path.
  template <class Lines, class Values>
  INLINE bool SpareZeros(const Lines& lines, Values& inverses) const {
    using V = typename Lines::Value;
    auto nonzeros = lines.Take(2);
    lines.Sum(nonzeros,
              [&](int64_t, int64_t i) ALWAYS_INLINE { return Drop(x.At(i) == 0, Splat<F>(1)); });
    bool is_done = true;
    lines.ForValues([&](int64_t slot, int64_t) ALWAYS_INLINE {
      inverses[slot] = Select(nonzeros[slot] == 0, V{} + 1, inverses[slot]);
      is_done &= All(inverses[slot] > 0);
    });
    return is_done;
  }

  // dx = (g - y * (g . y)) / norm. Below epsilon the divisor is constant, so g . y drops out.
  // Each y is taken times kRootOfBoost.
  template <class Lines>
  INLINE bool Backward(const Lines& lines) const {
    using V = typename Lines::Value;
    auto inverses = lines.Take(0);
    auto slopes = lines.Take(1);
    auto factors = lines.Take(2);  // first g . y, and then what multiplies x
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      const V norm = lines.Get(norms, line);
      const V inverse = Inverse(norm);
      inverses[slot] = Select(norm == 0, V{}, inverse * kRootOfBoost<F>);
      slopes[slot] = Select(norm == 0, V{} + slope_at_zero, inverse);
    });
    lines.Sum(factors, [&](int64_t slot, int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + lines.Ahead());
      g.Prefetch(i + lines.Ahead());
      return g.At(i) * (x.At(i) * inverses[slot]);
    });
    bool is_done = true;
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      const V norm = lines.Get(norms, line);
      factors[slot] = Select(norm < epsilon, V{}, factors[slot] * (slopes[slot] * inverses[slot]));
      const V bound = factors[slot] * norm * 2 + slopes[slot];  // no x is larger than the norm
      is_done &= All(bound * 0 == 0);
    });
    lines.ForPacks(task_end, [&](int64_t slot, int64_t i, int64_t end) ALWAYS_INLINE {
      const Pack<F> dx = g.At(i) * slopes[slot] - x.At(i) * factors[slot] * (1 / kBoost<F>);
      out.Put(i, end, dx, lines.Ahead());
    });
    return is_done;
  }
};

// A slab is all the lines that share their leading indices. A task is some whole slabs, or some of
// the lines of one slab.
struct L2Tiling {
  int64_t slabs;
  int64_t width;   // lines side by side
  int64_t across;  // tasks that share a slab
  int64_t slabs_per_task;
  int64_t tasks;

  explicit L2Tiling(const L2Job& job) {
    const int64_t lines = job.axis.stride;
    slabs = job.elements / job.axis.period;
    const int64_t parts = Max(CeilDiv(lines, kMostLines), CeilDiv(job.threads, slabs));
    width = Min(lines, CeilDiv(CeilDiv(lines, parts), kWidestPack) * kWidestPack);
    across = CeilDiv(lines, width);
    slabs_per_task = across > 1 ? 1 : CeilDiv(slabs, lrnjax::kTasksPerThread * job.threads);
    tasks = CeilDiv(slabs, slabs_per_task) * across;
  }
};

template <class T>
void RunTask(const L2Job& job, int64_t index, void* scratch, double*) {
  using F = Wide<T>;
  const L2Tiling tiling(job);
  const Axis axis = job.axis;
  const int64_t first_line = index % tiling.across * tiling.width;
  const int64_t first_slab = index / tiling.across * tiling.slabs_per_task;
  const int64_t end_slab = Min(tiling.slabs, first_slab + tiling.slabs_per_task);
  const L2Task<T> task{{job.x, 0, job.elements},
                       {job.g, 0, job.elements},
                       {job.out, 0, job.elements},
                       {job.norms, 0, tiling.slabs * axis.stride},
                       job.epsilon < kRootOfBoost<F> ? static_cast<F>(job.epsilon) : kNaN<F>,
                       static_cast<F>(job.slope_at_zero),
                       end_slab * axis.period};
  const auto run = [&](auto lines) ALWAYS_INLINE {
    bool is_done = true;
    for (int64_t slab = first_slab; slab < end_slab; ++slab) {
      lines.MoveTo(slab * axis.period + first_line, slab * axis.stride + first_line);
      is_done &= job.g ? task.Backward(lines) : task.Forward(lines);
    }
    return is_done;
  };
  const int64_t width = Min(tiling.width, axis.stride - first_line);
  const bool is_done = axis.stride == 1 ? run(ContiguousLine<F>(axis.period))
                                        : run(StridedLines<F>(axis, width, scratch));
  if (is_done) return;
  const int64_t begin = first_slab * axis.stride + first_line;
  lrnjax::RedoL2(job, {begin, width, axis.stride, end_slab - first_slab});
}

}  // namespace

namespace lrnjax::ISA {

Plan<L2Job> PlanL2(const L2Job& job) {
  return WithType(job.type, [&](auto type) {
    using T = decltype(type);
    const L2Tiling tiling(job);
    return Plan<L2Job>{tiling.tasks, StridedLines<Wide<T>>::ScratchBytes(tiling.width), RunTask<T>};
  });
}

}  // namespace lrnjax::ISA
