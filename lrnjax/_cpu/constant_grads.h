// The gradients of LRN's constants, for LRN and for the fused LRN-pool.
//
// With term = g x scale^(-beta - 1), they are sums over all elements:
//
//   a      -beta sum(x^2 (the sum of the terms whose windows hold x))
//   beta   -sum(term scale ln(scale))
//   k      -beta sum(term)
#pragma once

#include "job.h"
#include "range.h"

namespace {

// Partial sums over a few packs, times kBoost and without the constant factors.
template <class F>
struct ConstantGrads {
  Vector<F> of_a{}, of_beta{}, of_k{};

  // Adds a pack's share for beta and k. The caller adds to `of_a`, as it sums the window.
  INLINE void Add(Pack<F> term, Pack<F> scale, Pack<F> log2_scale) {
    of_beta += Products(term * scale, log2_scale);
    of_k += term.v[0] + term.v[1] + (term.v[2] + term.v[3]);
  }

  INLINE void AddTo(double* sums, F beta) const {
    constexpr double kLn2 = 0.6931471805599453;
    sums[lrnjax::kA] -= beta * SumOfLanes<F>(of_a) / kBoost<F>;
    sums[lrnjax::kBeta] -= kLn2 * SumOfLanes<F>(of_beta) / kBoost<F>;
    sums[lrnjax::kK] -= beta * SumOfLanes<F>(of_k) / kBoost<F>;
  }
};

inline bool AreFinite(const double* sums, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (!__builtin_isfinite(sums[i])) return false;
  }
  return true;
}

}  // namespace
