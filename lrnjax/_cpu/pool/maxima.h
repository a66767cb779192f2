// The maximum of each window in a chunk of outputs, and which tap won.
//
// The first maximum or the first NaN wins, in row-major order. The padding is skipped.
#pragma once

#include "pool/images.h"

namespace {

// The rows of inputs under one row of outputs.
template <class F>
struct Band {
  const F* const* rows;
  int64_t row_count;
  int64_t first_column;  // the input column at which each row starts
  int64_t first_tap;     // the index of the top row's first tap, in the padded window
};

template <class F>
struct Maxima {
  F* values;
  Int<F>* winners;  // may be null
};

// What a loop over outputs fetches along the way: so many inputs for each output.
struct Fetches {
  Upcoming upcoming;
  int64_t per_output;
};

// Replaces `best` and `winner` where `value` beats them.
template <class V, class I>
INLINE void Challenge(V& best, I& winner, V value, I index) {
  const I stays = (value <= best) | (best != best);
  best = stays ? best : value;
  winner = stays ? winner : index;
}

template <class F>
class WindowMaxima {
  using V = Vector<F>;
  using I = Vector<Int<F>>;
  static constexpr int kLanes = Pack<F>::kLanes;

 public:
  // A band has at most `most_rows`.
  WindowMaxima(const PoolJob& job, int64_t most_rows, Scratch& scratch)
      : job_(job), taps_(scratch.Take<Tap>(most_rows * MostInputs(job.columns, 1))) {}

  // Pools the outputs in `chunk`, looking at every tap of each.
  void Pool(Range chunk, const Band<F>& band, Maxima<F> to, Fetches fetches) const {
    to.winners ? Loop<true>(chunk, band, to, fetches) : Loop<false>(chunk, band, to, fetches);
  }

  // Pools the n elements from `at` of rows that are already pooled along their length. The winners
  // of a row lie `winners_offset` elements after its values.
  NOINLINE void PoolDown(const Band<F>& band, int64_t winners_offset, int64_t at, int64_t n,
                         Maxima<F> to) const {
    const int64_t taps_in_row = job_.columns.size;
    for (int64_t i = 0; i < n; i += Pack<F>::kSize) {
      const auto values = [&](int64_t row) ALWAYS_INLINE { return band.rows[row] + at + i; };
      const auto winners = [&](int64_t row) ALWAYS_INLINE {
        const Int<F> first_tap = band.first_tap + row * taps_in_row;
        return BitCast<Int<F>>(Load(values(row) + winners_offset)) + first_tap;
      };
      Pack<F> best = Load(values(0));
      Mask<F> winner = winners(0);
      for (int64_t row = 1; row < band.row_count; ++row) {
        const Pack<F> value = Load(values(row));
        const Mask<F> index = winners(row);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          Challenge(best.v[v], winner.v[v], value.v[v], index.v[v]);
      }
      Store(to.values + i, best);
      if (to.winners) Store(to.winners + i, winner);
    }
  }

 private:
  // One place in a window, counted from the window's first place inside the image.
  struct Tap {
    const F* values;
    Int<F> index;
  };

  template <bool kWinners>
  NOINLINE void Loop(Range chunk, Band<F> band, Maxima<F> to, Fetches fetches) const {
    const PoolAxis axis = job_.columns;
    const int64_t channels = job_.channels;
    const Tap* const first = taps_;
    const Tap* end = first;
    int64_t listed_columns = 0;
    for (int64_t pixel = chunk.begin, at = 0; pixel < chunk.end; ++pixel, at += channels) {
      const Range columns = InputsOf(axis, {pixel, pixel + 1});
      if (columns.Size() != listed_columns) {
        listed_columns = columns.Size();
        end = ListTaps(band, listed_columns);
      }
      const int64_t offset = (columns.begin - band.first_column) * channels;
      const Int<F> first_index = band.first_tap + columns.begin - Start(axis, pixel);
      ForVectors<kLanes>(channels, [&](auto count, int64_t c) ALWAYS_INLINE {
        constexpr int kCount = decltype(count)::value;
        for (int64_t i = 0; i < fetches.per_output; ++i) {
          fetches.upcoming.Fetch<kCount, kToL2>((at + c) * fetches.per_output +
                                                i * kCount * kLanes);
        }
        V best[kCount];
        I winner[kCount] = {};
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) best[v] = Read<V>(first->values + offset + c + v * kLanes);
        for (const Tap* tap = first + 1; tap < end; ++tap) {
          const F* const from = tap->values + offset + c;
          const I index = tap->index - I{};
#pragma GCC unroll 4
          for (int v = 0; v < kCount; ++v) {
            Challenge(best[v], winner[v], Read<V>(from + v * kLanes), index);
          }
        }
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) {
          Write(to.values + at + c + v * kLanes, best[v]);
          if (kWinners) Write(to.winners + at + c + v * kLanes, winner[v] + first_index);
        }
      });
    }
  }

  // Fills `taps_` for the windows that have so many columns inside the image. Returns the end of
  // the list.
  INLINE const Tap* ListTaps(const Band<F>& band, int64_t columns) const {
    Tap* tap = taps_;
    for (int64_t i = 0; i < band.row_count; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        *tap++ = {band.rows[i] + j * job_.channels, static_cast<Int<F>>(i * job_.columns.size + j)};
      }
    }
    return tap;
  }

  const PoolJob& job_;
  Tap* const taps_;
};

}  // namespace
