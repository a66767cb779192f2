// L2 normalization: a sum over the axis, then a second pass while the same data is in the cache.
//
// The formulas are written once, for a set of lines along the axis. A Row is one contiguous line,
// and its values are scalars. Columns are many strided lines side by side, one in each lane.
#include "l2/l2.h"

#include "arrays.h"

namespace {

using lrnjax::Axis;
using Job = lrnjax::L2Job;

constexpr int64_t kColumns = 512;  // lines side by side, at most
constexpr int64_t kBlock = 256;    // terms in a partial sum, so that long sums stay accurate

template <class F>
class Row {
  static constexpr int kSize = Pack<F>::kSize;

 public:
  using Value = F;

  INLINE explicit Row(int64_t length) : length_(length) {
    Int<F> index[kSize];
    for (int lane = 0; lane < kSize; ++lane) index[lane] = lane;
    tail_ = Load(index) < static_cast<Int<F>>((length - 1) % kSize + 1);
  }
  INLINE void MoveTo(int64_t begin, int64_t line) { begin_ = begin, line_ = line; }
  INLINE int64_t Ahead() const { return 1024; }

  // Calls f(slot, line) for each Value that the lines need, where `line` indexes the norms.
  template <class Function>
  INLINE void ForValues(Function f) const {
    f(0, line_);
  }

  // Calls f(slot, i) for each pack of elements.
  template <class Function>
  INLINE void ForPacks(Function f) const {
    for (int64_t i = begin_; i < begin_ + length_; i += kSize) f(0, i);
  }

  // Sets each slot of `sums` to the sum of its term(slot, i).
  template <class Term>
  INLINE void Sum(Value* sums, Term term) const {
    const int64_t last = begin_ + (length_ - 1) / kSize * kSize;
    Pack<F> total = Keep(tail_, term(0, last));
    for (int64_t i = begin_; i < last;) {
      Pack<F> part = term(0, i);
      for (const int64_t end = Min(last, i + kBlock * kSize); (i += kSize) < end;) {
        part = part + term(0, i);
      }
      total = total + part;
    }
    *sums = Total(total);
  }

  INLINE Value Get(const Array<F>& norms, int64_t line) const { return norms.data[line]; }
  INLINE void Set(const Array<F>& norms, int64_t line, Value v) const { norms.data[line] = v; }

  // Where the writing of a pack must stop. What lies before `limit` is written again later.
  INLINE int64_t End(int64_t limit) const { return limit; }

 private:
  const int64_t length_;
  Mask<F> tail_;
  int64_t begin_ = 0, line_ = 0;
};

template <class F>
class Columns {
  static constexpr int kSize = Pack<F>::kSize;

 public:
  using Value = Pack<F>;

  INLINE Columns(Axis axis, int64_t width)
      : axis_(axis), width_(width), slots_(CeilDiv(width, kSize)) {}
  INLINE void MoveTo(int64_t begin, int64_t line) { begin_ = begin, line_ = line; }
  INLINE int64_t Ahead() const { return width_ < axis_.stride ? 2 * axis_.stride : 1024; }

  template <class Function>
  INLINE void ForValues(Function f) const {
    for (int64_t slot = 0; slot < slots_; ++slot) f(slot, line_ + slot * kSize);
  }

  template <class Function>
  INLINE void ForPacks(Function f) const {
    ForRows(begin_, begin_ + axis_.period, f);
  }

  template <class Term>
  INLINE void Sum(Value* sums, Term term) const {
    Value parts[kColumns / kSize];
    ForValues([&](int64_t slot, int64_t) ALWAYS_INLINE { sums[slot] = Splat<F>(0); });
    for (int64_t i = begin_, end = i + axis_.period; i < end; i += kBlock * axis_.stride) {
      ForValues([&](int64_t slot, int64_t) ALWAYS_INLINE { parts[slot] = Splat<F>(0); });
      ForRows(i, Min(end, i + kBlock * axis_.stride), [&](int64_t slot, int64_t j) ALWAYS_INLINE {
        parts[slot] = parts[slot] + term(slot, j);
      });
      ForValues([&](int64_t slot, int64_t)
                    ALWAYS_INLINE { sums[slot] = sums[slot] + parts[slot]; });
    }
  }

  INLINE Value Get(const Array<F>& norms, int64_t line) const { return norms.At(line); }
  INLINE void Set(const Array<F>& norms, int64_t line, Value v) const {
    norms.Put(line, line_ + width_, v, 0);
  }

  INLINE int64_t End(int64_t limit) const { return width_ < axis_.stride ? row_ + width_ : limit; }

 private:
  template <class Function>
  INLINE void ForRows(int64_t begin, int64_t end, Function f) const {
    for (row_ = begin; row_ < end; row_ += axis_.stride) {
      for (int64_t slot = 0; slot < slots_; ++slot) f(slot, row_ + slot * kSize);
    }
  }

  const Axis axis_;
  const int64_t width_, slots_;
  int64_t begin_ = 0, line_ = 0;
  mutable int64_t row_ = 0;
};

template <class T>
struct Kernel {
  using F = Wide<T>;
  static constexpr int kSlots = kColumns / Pack<F>::kSize;
  static constexpr F kHuge = sizeof(F) == 4 ? 0x1p80 : 0x1p640;  // of a sum of squares

  Array<T> x, g, out;
  Array<F> norms;
  F epsilon, slope_at_zero;
  int64_t limit;  // the end of this task's elements

  template <class V>
  static INLINE V OrOne(V v) {
    return Select(v == 0, V{} + 1, v);
  }
  template <class V, class Least>
  static INLINE V AtLeast(V v, Least least) {
    return Select(v < least, V{} + least, v);
  }

  template <class Lines>
  INLINE void Forward(const Lines& lines) const {
    using V = typename Lines::Value;
    V sums[kSlots], factors[kSlots];
    lines.Sum(sums, [&](int64_t, int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + lines.Ahead());
      const Pack<F> v = x.At(i);
      return v * v;
    });
    // Where the squares may have overflowed or underflowed, sum again times a power of two.
    bool rescaled = false;
    lines.ForValues([&](int64_t slot, int64_t) ALWAYS_INLINE {
      const auto small = sums[slot] < 1 / kHuge;
      const auto large = sums[slot] > kHuge;
      factors[slot] = Select(small, V{} + kHuge, Select(large, V{} + 1 / kHuge, V{} + 1));
      rescaled |= Any(small | large);
    });
    if (__builtin_expect(rescaled, 0)) {
      lines.Sum(sums, [&](int64_t slot, int64_t i) ALWAYS_INLINE {
        const Pack<F> v = x.At(i) * factors[slot];
        return v * v;
      });
    }
    V* const inverses = sums;
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      const V norm = Sqrt(sums[slot]);
      if (norms.data) lines.Set(norms, line, norm / factors[slot]);
      inverses[slot] = 1 / OrOne(AtLeast(norm, epsilon * factors[slot]));
    });
    lines.ForPacks([&](int64_t slot, int64_t i) ALWAYS_INLINE {
      out.Put(i, lines.End(limit), x.At(i) * factors[slot] * inverses[slot], lines.Ahead());
    });
  }

  template <class Lines>
  INLINE void Backward(const Lines& lines) const {
    using V = typename Lines::Value;
    V inverses[kSlots], along[kSlots], slopes[kSlots];
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      inverses[slot] = 1 / OrOne(AtLeast(lines.Get(norms, line), epsilon));
    });
    lines.Sum(along, [&](int64_t slot, int64_t i) ALWAYS_INLINE {
      x.Prefetch(i + lines.Ahead()), g.Prefetch(i + lines.Ahead());
      return g.At(i) * (x.At(i) * inverses[slot]);
    });
    lines.ForValues([&](int64_t slot, int64_t line) ALWAYS_INLINE {
      const V norm = lines.Get(norms, line);
      along[slot] = Select(norm < epsilon, V{}, along[slot]);
      slopes[slot] = Select(norm == 0, V{} + slope_at_zero, inverses[slot]);
    });
    lines.ForPacks([&](int64_t slot, int64_t i) ALWAYS_INLINE {
      const Pack<F> dx = (g.At(i) - x.At(i) * inverses[slot] * along[slot]) * slopes[slot];
      out.Put(i, lines.End(limit), dx, lines.Ahead());
    });
  }
};

// A task is some whole slabs (all the lines that share their leading indices), or some of the
// columns of one slab.
struct Tiling {
  int64_t width, across;  // lines side by side, and tasks that share a slab
  int64_t slabs, tasks;   // slabs in a task

  explicit Tiling(const Job& job) {
    const Axis& axis = job.axis;
    const int64_t all = job.elements / axis.period;
    across = Max(CeilDiv(axis.stride, kColumns), CeilDiv(job.threads, all));
    width = Min(axis.stride, CeilDiv(CeilDiv(axis.stride, across), 64) * 64);
    across = CeilDiv(axis.stride, width);
    slabs = across > 1 ? 1 : CeilDiv(all, 8 * job.threads);
    tasks = CeilDiv(all, slabs) * across;
  }
};

template <class T>
void Run(const Job& job, int64_t task, void*, double*) {
  using F = Wide<T>;
  const Tiling t(job);
  const Axis axis = job.axis;
  const int64_t all = job.elements / axis.period, column = task % t.across * t.width;
  const int64_t first = task / t.across * t.slabs, end = Min(all, first + t.slabs);
  const Kernel<T> kernel{{job.x, 0, job.elements},
                         {job.g, 0, job.elements},
                         {job.out, 0, job.elements},
                         {job.norms, 0, all * axis.stride},
                         static_cast<F>(job.epsilon),
                         static_cast<F>(job.slope_at_zero),
                         end * axis.period};
  const auto run = [&](auto lines) ALWAYS_INLINE {
    for (int64_t slab = first; slab < end; ++slab) {
      lines.MoveTo(slab * axis.period + column, slab * axis.stride + column);
      job.g ? kernel.Backward(lines) : kernel.Forward(lines);
    }
  };
  if (axis.stride == 1) return run(Row<F>(axis.period));
  run(Columns<F>(axis, Min(t.width, axis.stride - column)));
}

}  // namespace

namespace lrnjax::ISA {

Plan<L2Job> PlanL2(const L2Job& job) {
  return WithType(
      job.type, [&](auto type) { return Plan<L2Job>{Tiling(job).tasks, 0, Run<decltype(type)>}; });
}

}  // namespace lrnjax::ISA
