// scale^-beta, for LRN and for the fused LRN-pool. The scale must be within its ScaleRange.
#pragma once

#include "power_methods.h"

namespace {

template <class F>
class Power {
  using P = Pack<F>;
  static constexpr bool kIsFloat = sizeof(F) == 4;

 public:
  explicit Power(F beta) : p_(-beta), method_(MethodFor(p_)) {
    if (method_ != kSeries) return;
    series_ = SeriesPower(p_);
#ifdef __AVX2__
    has_table_ = p_ >= -1 && p_ <= 1;
    if (has_table_) table_ = TabledPower(p_);
#endif
  }

  // If given, `log2` gets Log2(scale).
  INLINE P operator()(P scale, P* log2 = nullptr) const {
    if constexpr (kIsFloat) {
#ifdef __AVX2__
      if (has_table_ && !log2) return table_(scale, series_);
#endif
      if (method_ == kSeries) {
        const Logarithm log(scale);
        if (log2) *log2 = log.exponent + log.rest;
        return series_(log);
      }
    }
    if (log2) *log2 = Log2(scale);
    if (method_ == kThreeQuarters) return ThreeQuartersFromRoot(Root(scale));
    if (__builtin_expect(method_ == kInverseRoot, 1)) return 1 / Sqrt(scale);
    F lanes[P::kSize];
    Store(lanes, scale);
    LibraryPower(lanes, p_);
    return Load(lanes);
  }

 private:
  enum Method { kThreeQuarters, kInverseRoot, kSeries, kLibrary };

  static Method MethodFor(F p) {
    if (p == -0.75) return kThreeQuarters;
    if (p == -0.5) return kInverseRoot;
    const F most = SeriesPower::kLargestExponent;
    return kIsFloat && p != 0 && p >= -most && p <= most ? kSeries : kLibrary;
  }

  F p_;
  Method method_;
  SeriesPower series_;
#ifdef __AVX2__
  bool has_table_ = false;
  TabledPower table_;
#endif
};

// Power without its branches, for the beta that every real net has.
template <class F>
struct UsualPower {
  static constexpr F kBeta = 0.75;

  INLINE Pack<F> operator()(Pack<F> scale, Pack<F>* log2 = nullptr) const {
    if (log2) *log2 = Log2(scale);
    return ThreeQuartersFromRoot(Root(scale));
  }
};

}  // namespace
