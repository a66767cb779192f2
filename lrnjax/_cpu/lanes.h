// Small things that every kernel uses: ranges, masks for a pack that runs over an end, and sums
// across lanes.
#pragma once

#include <limits>

#include "arrays.h"

namespace {

template <class F>
constexpr F kInfinity = std::numeric_limits<F>::infinity();

constexpr int64_t kWidestPack = 64;  // elements, in any type and instruction set

// Localities for __builtin_prefetch. The L2 cache can wait for more lines at once than the L1.
constexpr int kToL1 = 3;
constexpr int kToL2 = 2;

// The indices from `begin` to before `end`.
struct Range {
  int64_t begin, end;
  INLINE int64_t Size() const { return end - begin; }
};

// A pack of ones and then a pack of zeros. Every mask of FirstLanes is a slice of it.
template <class F>
struct FirstLanesTable {
  Int<F> lanes[2 * Pack<F>::kSize] = {};

  constexpr FirstLanesTable() {
    for (int i = 0; i < Pack<F>::kSize; ++i) lanes[i] = -1;
  }
};
template <class F>
alignas(64) constexpr FirstLanesTable<F> kFirstLanesTable;

// The mask of a pack's first `count` lanes, or of all if it has fewer.
template <class F>
INLINE Mask<F> FirstLanes(int64_t count) {
  return Load(kFirstLanesTable<F>.lanes + Pack<F>::kSize - Min(count, Pack<F>::kSize));
}

// The products of two packs, added up into one vector.
template <class F>
INLINE Vector<F> Products(Pack<F> a, Pack<F> b) {
  return a.v[0] * b.v[0] + a.v[1] * b.v[1] + a.v[2] * b.v[2] + a.v[3] * b.v[3];
}

template <class F>
INLINE double SumOfLanes(Vector<F> v) {
  return Fold<F, kBytes>(v, [](auto left, auto right) { return left + right; });
}

}  // namespace
