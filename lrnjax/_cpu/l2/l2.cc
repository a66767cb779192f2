// L2 normalization: a sum over the axis, then a second pass while the same data is in the cache.
#include "l2/l2.h"

#include "l2/lines.h"
#include "rescale.h"

namespace {

using lrnjax::L2Job;

template <class T>
struct L2Task {
  using F = Wide<T>;

  Array<T> x, g, out;
  Array<F> norms;
  F epsilon, slope_at_zero;
  int64_t task_end;

  // 1 / max(norm, least), or 1 if both are 0.
  template <class V, class Least>
  static INLINE V Inverse(V norm, Least least) {
    const V divisor = Select(norm < least, V{} + least, norm);
    return 1 / Select(divisor == 0, V{} + 1, divisor);
  }

  template <class Lines>
  INLINE void Forward(const Lines& lines) const {
    using V = typename Lines::Value;
    auto sums = lines.Take(0);
    auto factors = lines.Take(1);
    auto inverses = lines.Take(2);
    lines.Sum(sums, [&](int64_t, int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + lines.Ahead());
      const Pack<F> v = x.At(i);
      return v * v;
    });
    // Where the squares may have overflowed or underflowed, sum again times a power of two.
    bool rescaled = false;
    lines.ForValues([&](int64_t slot, int64_t) ALWAYS_INLINE {
      factors[slot] = RescaleFactor<F>(sums[slot]);
      rescaled |= Any((factors[slot] < 1) | (factors[slot] > 1));
    });
    if (__builtin_expect(rescaled, 0)) {
      lines.Sum(sums, [&](int64_t slot, int64_t i) ALWAYS_INLINE {
        const Pack<F> v = x.At(i) * factors[slot];
        return v * v;
      });
    }
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      const V norm = Sqrt(sums[slot]);
      if (norms.data) lines.Set(norms, line, norm / factors[slot]);
      inverses[slot] = Inverse(norm, epsilon * factors[slot]);
    });
    lines.ForPacks(task_end, [&](int64_t slot, int64_t i, int64_t end) ALWAYS_INLINE {
      out.Put(i, end, x.At(i) * factors[slot] * inverses[slot], lines.Ahead());
    });
  }

  // dx = (g - y * (g . y)) / norm. Below epsilon the divisor is constant, so g . y drops out.
  template <class Lines>
  INLINE void Backward(const Lines& lines) const {
    using V = typename Lines::Value;
    auto inverses = lines.Take(0);
    auto g_dot_y = lines.Take(1);
    auto slopes = lines.Take(2);
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      inverses[slot] = Inverse(lines.Get(norms, line), epsilon);
    });
    lines.Sum(g_dot_y, [&](int64_t slot, int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + lines.Ahead());
      g.Prefetch(i + lines.Ahead());
      return g.At(i) * (x.At(i) * inverses[slot]);
    });
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      const V norm = lines.Get(norms, line);
      g_dot_y[slot] = Select(norm < epsilon, V{}, g_dot_y[slot]);
      slopes[slot] = Select(norm == 0, V{} + slope_at_zero, inverses[slot]);
    });
    lines.ForPacks(task_end, [&](int64_t slot, int64_t i, int64_t end) ALWAYS_INLINE {
      const Pack<F> dx = (g.At(i) - x.At(i) * inverses[slot] * g_dot_y[slot]) * slopes[slot];
      out.Put(i, end, dx, lines.Ahead());
    });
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
  const L2Task<T> task{{job.x, 0, job.elements},    {job.g, 0, job.elements},
                       {job.out, 0, job.elements},  {job.norms, 0, tiling.slabs * axis.stride},
                       static_cast<F>(job.epsilon), static_cast<F>(job.slope_at_zero),
                       end_slab * axis.period};
  const auto run = [&](auto lines) ALWAYS_INLINE {
    for (int64_t slab = first_slab; slab < end_slab; ++slab) {
      lines.MoveTo(slab * axis.period + first_line, slab * axis.stride + first_line);
      job.g ? task.Backward(lines) : task.Forward(lines);
    }
  };
  if (axis.stride == 1) return run(ContiguousLine<F>(axis.period));
  run(StridedLines<F>(axis, Min(tiling.width, axis.stride - first_line), scratch));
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
