// The two ways to walk over lines along the normalized axis, so that l2.cc has each formula once.
//
// What belongs to a line, such as its norm, is a Value. For a ContiguousLine that is a scalar.
// StridedLines lie side by side, one in each lane, so a Value is a pack. Callers keep them in
// Values, indexed by `slot`.
#pragma once

#include "job.h"
#include "lanes.h"

namespace {

using lrnjax::Axis;

// Side by side. Long rows let the processor prefetch, which matters more than staying in the L2.
constexpr int64_t kMostLines = 4096;
constexpr int kValueArrays = 3;         // that a caller may have
constexpr int64_t kTermsPerPart = 256;  // a long sum adds up such parts, to stay accurate
constexpr int64_t kAhead = 1024;        // how far to prefetch, in elements

template <class F>
class ContiguousLine {
  static constexpr int kSize = Pack<F>::kSize;

 public:
  using Value = F;
  struct Values {
    F only;
    INLINE F& operator[](int64_t) { return only; }
  };

  INLINE explicit ContiguousLine(int64_t length)
      : length_(length), tail_(FirstLanes<F>((length - 1) % kSize + 1)) {}

  // `begin` is the first element, and `line` the index of its norm.
  INLINE void MoveTo(int64_t begin, int64_t line) {
    begin_ = begin;
    line_ = line;
  }
  INLINE int64_t Ahead() const { return kAhead; }

  // The caller's array number `which`.
  INLINE Values Take(int /*which*/) const { return {}; }

  // Calls f(slot, line) for each Value.
  template <class Function>
  INLINE void ForValues(Function f) const {
    f(0, line_);
  }

  // Calls f(slot, i, end) for each pack of elements, which may be written up to `end`. A pack may
  // spill over up to `task_end`, since later lines overwrite that.
  template <class Function>
  INLINE void ForPacks(int64_t task_end, Function f) const {
    for (int64_t i = begin_; i < begin_ + length_; i += kSize) f(0, i, task_end);
  }

  // Sets each slot of `sums` to the sum of its term(slot, i).
  template <class Term>
  INLINE void Sum(Values& sums, Term term) const {
    const int64_t last = begin_ + (length_ - 1) / kSize * kSize;
    Pack<F> total = Keep(tail_, term(0, last));
    for (int64_t i = begin_; i < last;) {
      const int64_t end = Min(last, i + kTermsPerPart * kSize);
      Pack<F> part = term(0, i);
      for (i += kSize; i < end; i += kSize) part = part + term(0, i);
      total = total + part;
    }
    sums[0] = Total(total);
  }

  INLINE Value Get(const Array<F>& norms, int64_t line) const { return norms.data[line]; }
  INLINE void Set(const Array<F>& norms, int64_t line, Value v) const { norms.data[line] = v; }

 private:
  const int64_t length_;
  const Mask<F> tail_;
  int64_t begin_ = 0, line_ = 0;
};

// `width` lines, with the methods of ContiguousLine. A row is one element of each.
template <class F>
class StridedLines {
  static constexpr int kSize = Pack<F>::kSize;

 public:
  using Value = Pack<F>;
  using Values = Value*;

  // The caller's arrays, and one for Sum.
  static int64_t ScratchBytes(int64_t width) {
    return (kValueArrays + 1) * CeilDiv(width, kSize) * sizeof(Value);
  }

  INLINE StridedLines(Axis axis, int64_t width, void* scratch)
      : axis_(axis),
        width_(width),
        slots_(CeilDiv(width, kSize)),
        scratch_(static_cast<Value*>(scratch)) {}

  INLINE void MoveTo(int64_t begin, int64_t line) {
    begin_ = begin;
    line_ = line;
  }
  INLINE int64_t Ahead() const { return RowsTouch() ? kAhead : axis_.stride; }
  INLINE Values Take(int which) const { return scratch_ + which * slots_; }

  template <class Function>
  INLINE void ForValues(Function f) const {
    for (int64_t slot = 0; slot < slots_; ++slot) f(slot, line_ + slot * kSize);
  }

  template <class Function>
  INLINE void ForPacks(int64_t task_end, Function f) const {
    for (int64_t row = begin_; row < begin_ + axis_.period; row += axis_.stride) {
      const int64_t end = RowsTouch() ? task_end : row + width_;
      for (int64_t slot = 0; slot < slots_; ++slot) f(slot, row + slot * kSize, end);
    }
  }

  template <class Term>
  INLINE void Sum(Values& sums, Term term) const {
    const Values parts = Take(kValueArrays);
    for (int64_t slot = 0; slot < slots_; ++slot) sums[slot] = Value{};
    const int64_t end = begin_ + axis_.period;
    for (int64_t row = begin_; row < end;) {
      for (int64_t slot = 0; slot < slots_; ++slot) parts[slot] = Value{};
      const int64_t part_end = Min(end, row + kTermsPerPart * axis_.stride);
      for (; row < part_end; row += axis_.stride) {
        for (int64_t slot = 0; slot < slots_; ++slot) {
          parts[slot] = parts[slot] + term(slot, row + slot * kSize);
        }
      }
      for (int64_t slot = 0; slot < slots_; ++slot) sums[slot] = sums[slot] + parts[slot];
    }
  }

  INLINE Value Get(const Array<F>& norms, int64_t line) const { return norms.At(line); }
  INLINE void Set(const Array<F>& norms, int64_t line, Value v) const {
    norms.Put(line, line_ + width_, v, 0);
  }

 private:
  // Whether no other task's lines lie between two rows.
  INLINE bool RowsTouch() const { return width_ == axis_.stride; }

  const Axis axis_;
  const int64_t width_, slots_;
  Value* const scratch_;
  int64_t begin_ = 0, line_ = 0;
};

}  // namespace
