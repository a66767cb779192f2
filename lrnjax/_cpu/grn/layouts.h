// The two ways to walk over some channels of one image, so that grn.cc has each formula once.
//
// A walk hands each pack's Place to a function. Given an array with one value for each channel,
// Place::Of returns the values for that pack. Such arrays are padded, so that a whole pack can be
// loaded at any channel.
#pragma once

#include "lanes.h"

namespace {

constexpr int64_t kAhead = 2048;  // how far to prefetch, in elements

// Several sums that one walk takes together.
template <class F, int kCount>
struct Terms {
  Pack<F> of[kCount];
};
#define FOR_EACH_SUM _Pragma("GCC unroll 2") for (int k = 0; k < kCount; ++k)

// A long sum stays accurate by adding this many terms to a part, and then the part to the total.
constexpr int64_t kTermsPerPart = 32;

// Moves `part` into `total`. What rounding would lose stays in `part`, as in Kahan's sum.
template <class F>
INLINE void Carry(Pack<F>& total, Pack<F>& part) {
  const Pack<F> sum = total + part;
  part = Keep(sum - sum == 0, part - (sum - total));  // an infinite sum must not turn into NaN
  total = sum;
}

// Each channel is contiguous, and a pack holds neighbouring positions.
template <class F>
struct ChannelsFirst {
  static constexpr int kSize = Pack<F>::kSize;
  int64_t channels, positions;
  int64_t ahead = kAhead;

  struct Place {
    int64_t i, channel, position;
    int64_t end;  // a pack may spill over up to here, since later packs overwrite that
    INLINE F Of(const F* values) const { return values[channel]; }
    INLINE Mask<F> IsUnmasked(const Array<F>& mask) const { return mask.At(position) > 0; }
  };

  template <class Function>
  INLINE void ForPacks(Range range, Function f) const {
    for (int64_t c = range.begin; c < range.end; ++c) {
      for (int64_t p = 0; p < positions; p += kSize) {
        f(Place{c * positions + p, c, p, range.end * positions});
      }
    }
  }

  // Sets sums[k][channel] to the sum of term(place).of[k]. Only ChannelsLast needs scratch.
  template <int kCount, class Term>
  INLINE void Sum(Range range, F* const (&sums)[kCount], F* const*, Term term) const {
    const int64_t last = (positions - 1) / kSize * kSize;
    const Mask<F> tail = FirstLanes<F>(positions - last);
    for (int64_t c = range.begin; c < range.end; ++c) {
      const auto at = [&](int64_t p) ALWAYS_INLINE {
        return term(Place{c * positions + p, c, p, 0});
      };
      Terms<F, kCount> total{};
      Terms<F, kCount> part = at(last);
      FOR_EACH_SUM part.of[k] = Keep(tail, part.of[k]);
      for (int64_t p = 0; p < last;) {
        for (const int64_t end = Min(last, p + kTermsPerPart * kSize); p < end; p += kSize) {
          const Terms<F, kCount> terms = at(p);
          FOR_EACH_SUM part.of[k] = part.of[k] + terms.of[k];
        }
        if (p == last) break;
        FOR_EACH_SUM Carry(total.of[k], part.of[k]);
      }
      FOR_EACH_SUM sums[k][c] = Total(total.of[k] + part.of[k]);
    }
  }
};

// Each position is contiguous, and a pack holds neighbouring channels.
template <class F>
struct ChannelsLast {
  static constexpr int kSize = Pack<F>::kSize;
  static constexpr int kRows = 4;  // positions that are summed in registers
  int64_t channels, positions;
  int64_t ahead = CeilDiv(kAhead, channels) * channels;  // whole positions, to the same channels

  struct Place {
    int64_t i, channel, position, end;
    INLINE Pack<F> Of(const F* values) const { return Load(values + channel); }
    INLINE Mask<F> IsUnmasked(const Array<F>& mask) const {
      return Splat<Int<F>>(mask.data[position] > 0 ? -1 : 0);
    }
  };

  template <class Function>
  INLINE void ForPacks(Range range, Function f) const {
    const bool all = range.Size() == channels;
    for (int64_t p = 0; p < positions; ++p) {
      const int64_t row = p * channels;
      const int64_t stop = all ? positions * channels : row + range.end;
      for (int64_t c = range.begin; c < range.end; c += kSize) f(Place{row + c, c, p, stop});
    }
  }

  // As in ChannelsFirst. `parts` is scratch, shaped like `sums`.
  template <int kCount, class Term>
  INLINE void Sum(Range range, F* const (&sums)[kCount], F* const* parts, Term term) const {
    for (int64_t c = range.begin; c < range.end; c += kSize) {
      FOR_EACH_SUM Store(sums[k] + c, Pack<F>{});
      FOR_EACH_SUM Store(parts[k] + c, Pack<F>{});
    }
    for (int64_t p = 0; p < positions; p += kTermsPerPart) {
      for (int64_t q = p, end = Min(positions, p + kTermsPerPart); q < end; q += kRows) {
        for (int64_t c = range.begin; c < range.end; c += kSize) {
          Terms<F, kCount> part;
          FOR_EACH_SUM part.of[k] = Load(parts[k] + c);
          for (int64_t row = q; row < Min(end, q + kRows); ++row) {
            const Terms<F, kCount> terms = term(Place{row * channels + c, c, row, 0});
            FOR_EACH_SUM part.of[k] = part.of[k] + terms.of[k];
          }
          FOR_EACH_SUM Store(parts[k] + c, part.of[k]);
        }
      }
      for (int64_t c = range.begin; c < range.end; c += kSize) {
        FOR_EACH_SUM {
          Pack<F> total = Load(sums[k] + c);
          Pack<F> part = Load(parts[k] + c);
          Carry(total, part);
          Store(sums[k] + c, total);
          Store(parts[k] + c, part);
        }
      }
    }
  }
};

}  // namespace
