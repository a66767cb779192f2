// Transposes a row of pixels between an array with its channels first and a buffer with them last.
#pragma once

#include <utility>

#include "arrays.h"

namespace {

// The lanes of a and b in turn, from lane kFirst of each.
template <int kFirst, class V, size_t... kLane>
INLINE V Interleave(V a, V b, std::index_sequence<kLane...>) {
  return V{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
}

// Compilers keep a vector of 4 bytes in an integer register, and shuffle it lane by lane. So this
// works in vectors that hold the whole square.
INLINE void TransposeFourByFourBytes(const uint8_t* from, int64_t from_pitch, uint8_t* to,
                                     int64_t to_pitch) {
  using Lines = Vector<uint32_t, 16>;
  using Bytes = Vector<uint8_t, 16>;
  const auto line = [&](int i) ALWAYS_INLINE {
    return (Bytes)Lines{Read<uint32_t>(from + i * from_pitch)};
  };
  const auto mix = [](Bytes a, Bytes b) ALWAYS_INLINE {
    return Interleave<0>(a, b, std::make_index_sequence<16>{});
  };
  const Lines lines = (Lines)mix(mix(line(0), line(2)), mix(line(1), line(3)));
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) Write(to + i * to_pitch, lines[i]);
}

// A square of kSide by kSide. Interleaving its two halves log2(kSide) times transposes it.
template <int kSide, class T>
INLINE void TransposeSquare(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) {
  if constexpr (kSide == 1) {
    *to = *from;
  } else if constexpr (kSide * sizeof(T) == 4) {
    TransposeFourByFourBytes(from, from_pitch, to, to_pitch);
  } else {
    using V = Vector<T, kSide * sizeof(T)>;
    constexpr int kHalf = kSide / 2;
    constexpr std::make_index_sequence<kSide> kLanes;
    V lines[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) lines[i] = Read<V>(from + i * from_pitch);
#pragma GCC unroll 3
    for (int done = 1; done < kSide; done *= 2) {
      V mixed[kSide];
#pragma GCC unroll 4
      for (int i = 0; i < kHalf; ++i) {
        mixed[2 * i] = Interleave<0>(lines[i], lines[i + kHalf], kLanes);
        mixed[2 * i + 1] = Interleave<kHalf>(lines[i], lines[i + kHalf], kLanes);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) Write(to + i * to_pitch, lines[i]);
  }
}

// Copies between `planes`, where channels are `plane` elements apart, and `row`. It takes the
// largest squares that fit, and the last of them overlap the ones before.
template <bool kToRow, class T, int kSide = sizeof(T) < 4 ? 8 : 4>
NOINLINE void Transpose(T* planes, int64_t plane, T* row, int64_t pixels, int64_t channels) {
  if constexpr (kSide > 1) {
    if (pixels < kSide || channels < kSide) {
      return Transpose<kToRow, T, kSide == 8 ? 4 : 1>(planes, plane, row, pixels, channels);
    }
  }
  for (int64_t i = 0; i < channels; i += kSide) {
    const int64_t c = Min(i, channels - kSide);
    for (int64_t j = 0; j < pixels; j += kSide) {
      const int64_t p = Min(j, pixels - kSide);
      T* const in_planes = planes + c * plane + p;
      T* const in_row = row + p * channels + c;
      kToRow ? TransposeSquare<kSide>(in_planes, plane, in_row, channels)
             : TransposeSquare<kSide>(in_row, channels, in_planes, plane);
    }
  }
}

}  // namespace
