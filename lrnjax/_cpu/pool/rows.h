// Consecutive pixels with their channels last. Only the loops here know in which type an array is
// stored: the rest of the fused LRN-pool sees float or double.
#pragma once

#include "arrays.h"
#include "job.h"

namespace {

using lrnjax::Type;

// Calls f(T{}) for the type T in which `type` is stored, given that it is computed in F.
template <class F, class Function>
INLINE void WithStorage(Type type, Function f) {
  if constexpr (sizeof(F) == 4) {
    if (type == Type::kF16) return f(F16{});
    if (type == Type::kBF16) return f(BF16{});
  }
  f(F{});
}

// Copies integers to another width. The inner loop has a fixed length so that it is vectorized.
template <class From, class To>
NOINLINE void CopyIntegers(const From* __restrict from, int64_t n, To* __restrict to) {
  int64_t i = 0;
  for (; i + 64 <= n; i += 64) {
    for (int j = 0; j < 64; ++j) to[i + j] = static_cast<To>(from[i + j]);
  }
  for (; i < n; ++i) to[i] = static_cast<To>(from[i]);
}

// Each method works on the n elements from `at`.
struct PixelRow {
  char* data;
  int64_t size;   // elements that may be read
  int64_t width;  // of an element, in bytes
  Type type;      // a row of winners ignores it

  // Stores f(i, pack) in `to`, for each pack.
  template <class F, class Function>
  INLINE void Get(int64_t at, int64_t n, F* to, Function f) const {
    WithStorage<F>(type, [&](auto stored) ALWAYS_INLINE {
      const Array<decltype(stored)> array(data, 0, size);
      for (int64_t i = 0; i < n; i += Pack<F>::kSize) Store(to + i, f(i, array.At(at + i)));
    });
  }

  // Writes `from` to the row, and calls f(i, pack) for each pack.
  template <class F, class Function>
  INLINE void Put(int64_t at, int64_t n, const F* from, Function f) const {
    WithStorage<F>(type, [&](auto stored) ALWAYS_INLINE {
      const Array<decltype(stored)> array(data, 0, size);
      for (int64_t i = 0; i < n; i += Pack<F>::kSize) {
        const Pack<F> v = Load(from + i);
        array.Put(at + i, at + n, v, n);
        f(i, v);
      }
    });
  }

  template <class F>
  NOINLINE void Get(int64_t at, int64_t n, F* to) const {
    Get(at, n, to, [](int64_t, Pack<F> v) ALWAYS_INLINE { return v; });
  }
  template <class F>
  NOINLINE void Put(int64_t at, int64_t n, const F* from) const {
    Put(at, n, from, [](int64_t, Pack<F>) ALWAYS_INLINE {});
  }

  template <class I>
  void GetWinners(int64_t at, int64_t n, I* to) const {
    if (width == 1) return CopyIntegers(reinterpret_cast<const uint8_t*>(data) + at, n, to);
    CopyIntegers(reinterpret_cast<const int32_t*>(data) + at, n, to);
  }
  template <class I>
  void PutWinners(int64_t at, int64_t n, const I* from) const {
    if (width == 1) return CopyIntegers(from, n, reinterpret_cast<uint8_t*>(data) + at);
    CopyIntegers(from, n, reinterpret_cast<int32_t*>(data) + at);
  }
};

}  // namespace
