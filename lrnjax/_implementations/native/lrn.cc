// LRN in one pass over memory, for every layout.
//
// The array is flat, and a neighbour is the same pack loaded again, `stride` elements away. Where
// a pack meets the end of an axis, a mask drops the lanes whose neighbour lies beyond it. So short
// axes waste no lanes, nothing is transposed, and every sum is a fresh one over its own window.
//
// A task is a sequence of runs: consecutive pieces of the array or, if a window's rows would not
// fit in the cache, the same few columns of each row. The backward pass computes each element's
// term once, a few runs ahead of the output, into a ring that stays in the cache.
#include "arrays.h"
#include "job.h"
#include "power.h"

namespace {

using lrnjax::Axis;
using lrnjax::Job;

constexpr int64_t kRun = 512;          // elements in a run of consecutive pieces
constexpr int64_t kColumns = 2048;     // elements in a run of columns, at most
constexpr int64_t kCached = 1 << 16;   // elements that a window may span and still be in the cache
constexpr int64_t kLeastTask = 1 << 15;  // elements that are worth waking a thread for

// Where the lanes of a pack are along one axis, as the pack moves through the array.
template <class F>
class Walker {
 public:
  static constexpr int kSize = Pack<F>::kSize;

  explicit Walker(Axis axis) : axis_(axis), step_(kSize % axis.period) {
    Int<F> lanes[kSize];
    for (int i = 0, at = 0; i < kSize; ++i, at = at + 1 == axis.period ? 0 : at + 1) lanes[i] = at;
    lanes_ = Load(lanes);
  }

  INLINE void MoveTo(int64_t i) { at_ = i % axis_.period; }
  INLINE void Advance() { at_ += at_ + step_ < axis_.period ? step_ : step_ - axis_.period; }

  // The sum of term(i + d * pitch) over the neighbours d that are on the axis.
  template <class Term>
  INLINE Pack<F> Sum(int64_t i, int64_t pitch, Term term) const {
    const int64_t left = axis_.period - at_;  // elements until the axis starts again
    Pack<F> sum = Splat<F>(0);
    if (at_ >= axis_.before * axis_.stride && left - kSize >= axis_.after * axis_.stride) {
      for (int64_t d = -axis_.before; d <= axis_.after; ++d) sum = sum + term(i + d * pitch);
      return sum;
    }
    for (int64_t d = -axis_.before; d <= axis_.after; ++d) {
      // Neighbour d is on the axis for the lanes from `first` to `end`, and again a period later.
      const int64_t first = -at_ - Min(d, 0) * axis_.stride, end = left - Max(d, 0) * axis_.stride;
      if (left >= kSize && (first >= kSize || end <= 0)) continue;
      Pack<F> value = term(i + d * pitch);
      if (left < kSize) {
        const Mask<F> later = Drop(From(end + axis_.period), From(first + axis_.period));
        value = Keep(Drop(From(end), From(first)) | later, value);
      } else if (first > 0) {
        value = Keep(From(first), value);
      } else if (end < kSize) {
        value = Drop(From(end), value);
      }
      sum = sum + value;
    }
    return sum;
  }

 private:
  INLINE Mask<F> From(int64_t lane) const {
    return lanes_ > static_cast<Int<F>>(Max(0, Min(lane, kSize)) - 1);
  }

  Axis axis_;
  int64_t step_, at_ = 0;
  Mask<F> lanes_;  // each lane's index, modulo the period
};

// A window along one axis, or a box along two.
template <class F, int kAxes>
class Window {
 public:
  Window(const Job& job, bool mirrored)
      : outer_(Side(job.axes[0], mirrored)), inner_(Side(job.axes[kAxes - 1], mirrored)),
        outer_stride_(job.axes[0].stride) {}

  // Calls body(i) for each pack from `begin` to `end`, with the window moved there.
  template <class Body>
  INLINE void Sweep(int64_t begin, int64_t end, Body body) {
    inner_.MoveTo(begin);
    if (kAxes == 2) outer_.MoveTo(begin);
    for (int64_t i = begin; i < end; i += Pack<F>::kSize) {
      body(i);
      inner_.Advance();
      if (kAxes == 2) outer_.Advance();
    }
  }

  // The sum of `term` over the window around i, where neighbours on the last axis are `pitch` apart.
  template <class Term>
  INLINE Pack<F> Sum(int64_t i, int64_t pitch, Term term) const {
    const auto row = [&](int64_t j) LAMBDA { return inner_.Sum(j, pitch, term); };
    if constexpr (kAxes == 2) {
      return outer_.Sum(i, outer_stride_, row);
    } else {
      return row(i);
    }
  }

 private:
  static Axis Side(Axis a, bool mirrored) {
    return mirrored ? Axis{a.stride, a.period, a.after, a.before} : a;
  }

  Walker<F> outer_, inner_;
  int64_t outer_stride_;
};

// How a group is cut into tasks and runs. Run r of a task starts at `begin + r * pitch`.
struct Tiling {
  bool by_columns;
  int64_t width, pitch;   // elements in a run, and between runs
  int64_t runs;           // in a task
  int64_t across;         // tasks that share a row
  int64_t tasks;          // in a group
  int64_t behind, ahead;  // runs whose terms the backward pass needs around its own
  int64_t ring;           // elements: a power of two

  explicit Tiling(const Job& job) {
    const Axis& axis = job.axes[0];
    int64_t before = 0, after = 0;
    for (int i = 0; i < job.axis_count; ++i) {
      before += job.axes[i].before * job.axes[i].stride;
      after += job.axes[i].after * job.axes[i].stride;
    }
    const int64_t share = job.elements / CeilDiv(job.threads, job.groups);
    // Consecutive pieces also repeat each other's edges, which must be a small part of them.
    by_columns = job.axis_count == 1 && axis.stride >= kRun &&
                 (before + after > kCached || (job.g && 8 * (before + after) > share));
    if (by_columns) {
      const int64_t slabs = job.elements / axis.period;
      across = Max(CeilDiv(axis.stride, kColumns), CeilDiv(job.threads, slabs * job.groups));
      width = CeilDiv(CeilDiv(axis.stride, across), 64) * 64;
      across = CeilDiv(axis.stride, width);
      pitch = axis.stride, runs = axis.period / axis.stride, tasks = slabs * across;
      behind = axis.after, ahead = axis.before;
    } else {
      const int64_t least = Max(kLeastTask, 8 * (before + after));
      tasks = Min(Max(1, job.elements / least), 8 * job.threads);
      if (tasks > job.threads) tasks -= tasks % job.threads;
      width = pitch = kRun, across = 1, runs = CeilDiv(job.elements, tasks * kRun);
      behind = CeilDiv(after, kRun), ahead = CeilDiv(before, kRun);
    }
    for (ring = 64; ring < (behind + 1 + ahead) * width;) ring *= 2;
  }
};

template <class T, int kAxes>
class Task {
  using F = Wide<T>;
  static constexpr int kSize = Pack<F>::kSize;

 public:
  static void Run(const Job& job, int64_t index, void* scratch) {
    const Tiling tiling(job);
    const Task task(job, tiling, index / tiling.tasks, index % tiling.tasks);
    if (job.g) {
      task.Backward(job, static_cast<F*>(scratch));
    } else {
      task.Forward(job);
    }
  }

 private:
  Task(const Job& job, const Tiling& tiling, int64_t group, int64_t index)
      : tiling_(tiling), stride_(job.axes[kAxes - 1].stride),
        x_(job.x, group, job.elements), g_(job.g, group, job.elements),
        out_(job.out, group, job.elements), scale_(job.statistic, group, job.elements),
        a_(static_cast<const F*>(job.constants)[3 * group]),
        beta_(static_cast<const F*>(job.constants)[3 * group + 1]),
        k_(static_cast<const F*>(job.constants)[3 * group + 2]), gain_(beta_) {
    const int64_t column = index % tiling.across * tiling.width;
    begin_ = index / tiling.across * tiling.runs * tiling.pitch + column;
    width_ = Min(tiling.width, tiling.pitch - column);
  }

  INLINE int64_t Begin(int64_t run) const { return begin_ + run * tiling_.pitch; }
  INLINE int64_t End(int64_t run) const { return Min(Begin(run) + width_, x_.size); }

  INLINE Pack<F> Scale(const Window<F, kAxes>& window, int64_t i) const {
    const auto square = [&](int64_t j) LAMBDA {
      const Pack<F> v = x_.At(j);
      return v * v;
    };
    Pack<F> energy = window.Sum(i, stride_, square);
    if (__builtin_expect(a_ == 0, 0)) energy = Drop(energy == kInfinity<F>, energy);
    return k_ + a_ * energy;
  }

  INLINE void Forward(const Job& job) const {
    Window<F, kAxes> window(job, false);
    for (int64_t run = 0; run < tiling_.runs; ++run) {
      const int64_t end = End(run);
      window.Sweep(Begin(run), end, [&](int64_t i) LAMBDA {
        const Pack<F> scale = Scale(window, i);
        if (scale_.data) scale_.Put(i, end, scale);
        out_.Put(i, end, x_.At(i) * gain_(scale));
      });
    }
  }

  INLINE void Backward(const Job& job, F* scratch) const {
    const Tiling& t = tiling_;
    Window<F, kAxes> window(job, false), mirrored(job, true);
    F* const direct = scratch;        // g * scale^-beta
    F* const terms = scratch + t.ring;  // that times x / scale, with its first pack again at the end
    const int64_t wrap = t.ring - 1, pitch = t.by_columns ? t.width : stride_;
    const F factor = -2 * a_ * beta_;

    const auto produce = [&](int64_t run) LAMBDA {
      const int64_t shift = run * t.width - Begin(run);
      window.Sweep(Begin(run), End(run), [&](int64_t i) LAMBDA {
        const Pack<F> scale = scale_.data ? scale_.At(i) : Scale(window, i);
        const Pack<F> scaled = g_.At(i) * gain_(scale);
        const Pack<F> term = scaled * Drop(IsZero(scale), x_.At(i) / scale);
        const int64_t slot = (i + shift) & wrap;
        Store(direct + slot, scaled);
        Store(terms + slot, term);
        if (slot == 0) Store(terms + t.ring, term);
      });
    };
    const auto consume = [&](int64_t run) LAMBDA {
      const int64_t shift = run * t.width - Begin(run), end = End(run);
      const auto term = [&](int64_t slot) LAMBDA { return Load(terms + (slot & wrap)); };
      mirrored.Sweep(Begin(run), end, [&](int64_t i) LAMBDA {
        const Pack<F> spread = mirrored.Sum(i + shift, pitch, term);
        out_.Put(i, end, Load(direct + ((i + shift) & wrap)) + factor * x_.At(i) * spread);
      });
    };

    for (int64_t run = -t.behind; run < t.runs + t.ahead; ++run) {
      if (t.by_columns ? run >= 0 && run < t.runs : Begin(run) >= 0) produce(run);
      if (run >= t.ahead) consume(run - t.ahead);
    }
  }

  const Tiling tiling_;
  const int64_t stride_;
  const Array<T> x_, g_, out_;
  const Array<F> scale_;
  const F a_, beta_, k_;
  const Gain<F> gain_;
  int64_t begin_, width_;
};

}  // namespace

namespace lrnjax::ISA {

Plan PlanLrn(const Job& job) {
  return WithType(job.type, [&](auto type) {
    using T = decltype(type);
    const Tiling tiling(job);
    const int64_t scratch = job.g ? (2 * tiling.ring + 64) * sizeof(Wide<T>) : 0;
    const auto run = job.axis_count == 1 ? Task<T, 1>::Run : Task<T, 2>::Run;
    return Plan{job.groups * tiling.tasks, scratch, run};
  });
}

}  // namespace lrnjax::ISA
