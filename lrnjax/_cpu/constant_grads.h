// The gradients of LRN's constants, for LRN and for the fused LRN-pool.
//
// With direct = g scale^-beta and ratio = x / scale, they are sums over all elements:
//
//   a      -beta sum(direct ratio (the window's sum of squares))
//   beta   -sum(direct x ln(scale))
//   k      -beta sum(direct ratio)
#pragma once

#include "job.h"
#include "lanes.h"

namespace {

// Partial sums over a few packs, without the constant factors.
template <class F>
struct ConstantGrads {
  Vector<F> of_a{}, of_beta{}, of_k{};

  // Adds a pack's terms for beta and k. The caller adds to `of_a`, as it sums the window.
  INLINE void Add(Pack<F> x, Pack<F> direct, Pack<F> ratio, Pack<F> log2_scale) {
    of_beta += Products(direct * x, log2_scale);
    of_k += Products(direct, ratio);
  }

  INLINE void AddTo(double* sums, F beta) const {
    constexpr double kLn2 = 0.6931471805599453;
    sums[lrnjax::kA] -= beta * SumOfLanes<F>(of_a);
    sums[lrnjax::kBeta] -= kLn2 * SumOfLanes<F>(of_beta);
    sums[lrnjax::kK] -= beta * SumOfLanes<F>(of_k);
  }
};

}  // namespace
