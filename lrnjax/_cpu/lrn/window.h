// Sums over a window, in a flat array.
//
// A neighbour is the same pack loaded again, `stride` elements away. Where a pack meets the end of
// an axis, a mask drops the lanes whose neighbour lies beyond it. So short axes waste no lanes,
// nothing is transposed, and every sum is a fresh one that sees only its own window.
#pragma once

#include "job.h"
#include "lanes.h"

namespace {

using lrnjax::Axis;

// A window's reach along each axis, where that is known at compile time and its sums are unrolled.
template <int before, int after>
struct Reach {
  static constexpr bool kKnown = before >= 0;
  static constexpr int kBefore = before;
  static constexpr int kAfter = after;
  using Mirrored = Reach<after, before>;
};
using AnyReach = Reach<-1, -1>;

// Follows a pack along one axis, and knows which of its lanes have which neighbours.
template <class F>
class Walker {
  static constexpr int kSize = Pack<F>::kSize;
  static constexpr int64_t kLargestTable = 1 << 13;  // lanes, for the L1 cache

 public:
  // Lanes of masks for each tap. A short axis has a table of the masks for all its positions. A
  // long one seldom needs a mask, and makes them for one pack at a time.
  static int64_t TableWidth(Axis axis) {
    const bool is_short = axis.period <= kLargestTable / (axis.before + 1 + axis.after);
    return (is_short ? CeilDiv(axis.period, kSize) * kSize : 0) + kSize;
  }
  static int64_t ScratchSize(Axis axis) {
    return (axis.before + 1 + axis.after) * TableWidth(axis);
  }

  // Takes ScratchSize(axis) elements from `scratch`.
  INLINE Walker(Axis axis, F*& scratch)
      : axis_(axis),
        step_(kSize % axis.period),
        width_(TableWidth(axis)),
        interior_begin_(axis.before * axis.stride),
        interior_size_(
            Max(0, axis.period - axis.after * axis.stride - kSize + 1 - interior_begin_)),
        masks_(reinterpret_cast<Int<F>*>(scratch)) {
    scratch += ScratchSize(axis);
    for (int64_t at = 0; HasTable() && at < width_; at += kSize) {
      MakeMasks(axis, at % axis.period, masks_ + at, width_);
    }
  }

  // Whether the packs from `begin` to `end` can be summed without making masks.
  bool HasMasks(int64_t begin, int64_t end) const {
    if (HasTable()) return true;
    const int64_t first = begin % axis_.period - interior_begin_;
    return first >= 0 && static_cast<uint64_t>(first + end - begin - kSize) < interior_size_;
  }

  INLINE void MoveTo(int64_t i) { at_ = i % axis_.period; }
  INLINE void Advance() { at_ += at_ + step_ < axis_.period ? step_ : step_ - axis_.period; }

  // The sum of load(i + d * pitch), or of its squares, over the neighbours d that are on the axis.
  template <class R, bool kSquares, class Loader>
  INLINE Pack<F> Sum(int64_t i, int64_t pitch, Loader load) {
    Pack<F> sum = load(i);
    if (kSquares) sum = sum * sum;
    const auto add = [&](Pack<F> v) ALWAYS_INLINE { sum = kSquares ? sum + v * v : sum + v; };
    if (IsInterior()) {
      ForNeighbours<R>([&](int64_t d, int64_t) ALWAYS_INLINE { add(load(i + d * pitch)); });
    } else {
      const Int<F>* masks = R::kKnown ? masks_ + at_ : Masks();
      ForNeighbours<R>([&](int64_t d, int64_t n) ALWAYS_INLINE {
        add(Keep(Load(masks + n * width_), load(i + d * pitch)));
      });
    }
    return sum;
  }

  const Axis& axis() const { return axis_; }

  // Whether every lane of this pack has all its neighbours on the axis.
  INLINE bool IsInterior() const {
    return static_cast<uint64_t>(at_ - interior_begin_) < interior_size_;
  }

  // This pack's masks: one for each tap, `pitch` apart.
  INLINE const Int<F>* TapMasks(int64_t& pitch) {
    pitch = IsInterior() ? 0 : width_;
    return IsInterior() ? kFirstLanesTable<F>.lanes : Masks();
  }

 private:
  INLINE bool HasTable() const { return width_ > kSize; }

  // Calls f(d, n) for each neighbour but the element itself, where n is its place in the window.
  template <class R, class Function>
  INLINE void ForNeighbours(Function f) const {
    if constexpr (R::kKnown) {
#pragma GCC unroll 8
      for (int d = -R::kBefore; d <= R::kAfter; ++d) {
        if (d != 0) f(d, d + R::kBefore);
      }
    } else {
      for (int64_t d = -axis_.before; d < 0; ++d) f(d, d + axis_.before);
      for (int64_t d = 1; d <= axis_.after; ++d) f(d, d + axis_.before);
    }
  }

  INLINE const Int<F>* Masks() {
    if (HasTable()) return masks_ + at_;
    if (at_ < made_at_ || at_ > good_until_) {  // masks stay valid within one step of the axis
      MakeMasks(axis_, at_, masks_, width_);
      made_at_ = at_;
      good_until_ = Max(at_, at_ - at_ % axis_.stride + axis_.stride - kSize);
    }
    return masks_;
  }

  // Writes the masks of the pack at position `at`: one for each tap, `width` apart.
  static NOINLINE void MakeMasks(Axis axis, int64_t at, Int<F>* masks, int64_t width) {
    Int<F> index[kSize];
    for (int i = 0; i < kSize; ++i) index[i] = i;
    for (int64_t i = axis.period; i < kSize; ++i) index[i] = index[i - axis.period];
    const Mask<F> lanes = Load(index);
    const auto lanes_from = [&](int64_t lane) ALWAYS_INLINE {
      return lanes > static_cast<Int<F>>(Max(0, Min(lane, kSize)) - 1);
    };
    for (int64_t d = -axis.before; d <= axis.after; ++d, masks += width) {
      // Neighbour d is on the axis for the lanes from `begin` to `end`, and again a period later.
      const int64_t begin = -Min(d, 0) * axis.stride - at;
      const int64_t end = axis.period - Max(d, 0) * axis.stride - at;
      const Mask<F> later = Drop(lanes_from(end + axis.period), lanes_from(begin + axis.period));
      Store(masks, Drop(lanes_from(end), lanes_from(begin)) | later);
    }
  }

  const Axis axis_;
  const int64_t step_, width_;
  // The positions at which a pack needs no mask.
  const int64_t interior_begin_;
  const uint64_t interior_size_;
  Int<F>* const masks_;
  int64_t at_ = 0;                         // the pack's position within the period
  int64_t made_at_ = 0, good_until_ = -1;  // without a table, the positions that `masks_` serves
};

// A window along one axis, or a box along two.
template <class F, int kAxes>
class Window {
 public:
  static int64_t ScratchSize(const Axis* axes) {
    return Walker<F>::ScratchSize(Outer(axes)) + Walker<F>::ScratchSize(axes[kAxes - 1]);
  }

  INLINE Window(const Axis* axes, bool mirrored, F*& scratch)
      : outer_(MirroredIf(Outer(axes), mirrored), scratch),
        inner_(MirroredIf(axes[kAxes - 1], mirrored), scratch),
        outer_stride_(axes[0].stride) {}

  bool HasMasks(int64_t begin, int64_t end) const {
    return inner_.HasMasks(begin, end) && (kAxes == 1 || outer_.HasMasks(begin, end));
  }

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

  // As Walker::Sum, where `pitch` is that of the last axis.
  template <class R, bool kSquares, class Loader>
  INLINE Pack<F> Sum(int64_t i, int64_t pitch, Loader load) {
    const auto row = [&](int64_t j)
                         ALWAYS_INLINE { return inner_.template Sum<R, kSquares>(j, pitch, load); };
    if constexpr (kAxes == 2) {
      return outer_.template Sum<R, false>(i, outer_stride_, row);
    } else {
      return row(i);
    }
  }

  // Calls f(tap, j, keep) for each tap in row-major order. The neighbours' pack starts at j, and
  // keep(pack) clears the lanes whose neighbour is beyond the end of an axis.
  template <class Function>
  INLINE void ForEachTap(int64_t i, int64_t pitch, Function f) {
    const Axis& rows = outer_.axis();
    const Axis& columns = inner_.axis();
    const int64_t height = kAxes == 2 ? rows.before + 1 + rows.after : 1;
    const int64_t width = columns.before + 1 + columns.after;
    const int64_t first = i - rows.before * rows.stride - columns.before * pitch;
    if (inner_.IsInterior() && (kAxes == 1 || outer_.IsInterior())) {
      for (int64_t r = 0; r < height; ++r) {
        for (int64_t c = 0; c < width; ++c) {
          f(r * width + c, first + r * rows.stride + c * pitch,
            [](Pack<F> v) ALWAYS_INLINE { return v; });
        }
      }
      return;
    }
    int64_t row_pitch = 0;
    int64_t column_pitch = 0;
    const Int<F>* row_masks = kAxes == 2 ? outer_.TapMasks(row_pitch) : nullptr;
    const Int<F>* column_masks = inner_.TapMasks(column_pitch);
    for (int64_t r = 0; r < height; ++r) {
      const Mask<F> row = kAxes == 2 ? Load(row_masks + r * row_pitch) : Splat<Int<F>>(-1);
      for (int64_t c = 0; c < width; ++c) {
        f(r * width + c, first + r * rows.stride + c * pitch, [&](Pack<F> v) ALWAYS_INLINE {
          return Keep(row & Load(column_masks + c * column_pitch), v);
        });
      }
    }
  }

 private:
  // A 1-D window gets a dummy outer axis, long enough to have no table of masks. (It cannot be
  // Axis{1, 1, 0, 0}: for AVX-512, GCC 12.2 miscompiles that into four ones.)
  static Axis Outer(const Axis* axes) { return kAxes == 2 ? axes[0] : Axis{1, INT32_MAX, 0, 0}; }
  static Axis MirroredIf(Axis a, bool mirrored) {
    return mirrored ? Axis{a.stride, a.period, a.after, a.before} : a;
  }

  Walker<F> outer_, inner_;
  const int64_t outer_stride_;
};

}  // namespace
