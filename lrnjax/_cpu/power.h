// Multiplies a pack by scale^-beta, for LRN and for the fused LRN-pool.
#pragma once

#include "power_methods.h"

namespace {

template <class F>
class Power {
  using P = Pack<F>;
  static constexpr bool kIsFloat = sizeof(F) == 4;

 public:
  // With |beta| above 1 the power can overflow or underflow when the product does not. So Times
  // then multiplies twice, by the power of half the exponent.
  explicit Power(F beta)
      : twice_(beta > 1 || beta < -1), p_(twice_ ? -beta / 2 : -beta), method_(MethodFor(p_)) {
    if (method_ != kSeries) return;
    series_ = SeriesPower(p_);
#ifdef __AVX2__
    has_table_ = !twice_;
    if (has_table_) table_ = TabledPower(p_);
#endif
  }

  // v * scale^-beta, and 0 where the scale is 0. If given, `log2` gets Log2(scale).
  INLINE P Times(P v, P scale, P* log2 = nullptr) const {
    P power = Raise(scale, log2);
    if (__builtin_expect(twice_, 0)) {
      // Keep the power finite, so that a v of 0 gives 0.
      power = Select(power == kInfinity<F>, Splat(std::numeric_limits<F>::max()), power);
      v = v * power;
    }
    return v * power;
  }

  // v / scale, and 0 where the scale is 0.
  static INLINE P Over(P v, P scale) { return Drop(IsZero(scale), v / scale); }

 private:
  enum Method { kThreeQuarters, kInverseRoot, kSeries, kLibrary };

  static Method MethodFor(F p) {
    if (p == -0.75) return kThreeQuarters;
    if (p == -0.5) return kInverseRoot;
    const F most = SeriesPower::kLargestExponent;
    return kIsFloat && p != 0 && p >= -most && p <= most ? kSeries : kLibrary;
  }

  // s^p, and 0 where s is 0.
  INLINE P Raise(P s, P* log2) const {
    if constexpr (kIsFloat) {
#ifdef __AVX2__
      if (has_table_ && !log2) return table_(s, series_);
#endif
      if (method_ == kSeries) {
        const Logarithm log(s);
        if (log2) *log2 = log.exponent + log.rest;
        return series_(s, log);
      }
    }
    if (log2) *log2 = Log2(s);
    P power;
    if (method_ == kThreeQuarters) {
      power = ThreeQuartersFromRoot(Root(s));
    } else if (__builtin_expect(method_ == kInverseRoot, 1)) {
      power = 1 / Sqrt(s);
    } else {
      F lanes[P::kSize];
      Store(lanes, s);
      LibraryPower(lanes, p_);
      power = Load(lanes);
    }
    return Drop(IsZero(s), power);
  }

  bool twice_;
  F p_;
  Method method_;
  SeriesPower series_;
#ifdef __AVX2__
  bool has_table_ = false;
  TabledPower table_;
#endif
};

// Power without its branches and its checks for 0, for the constants that every real net has.
template <class F>
struct UsualPower {
  using P = Pack<F>;

  static bool Fits(F beta, F k) { return beta == 0.75 && k >= kLeastNormal<F>; }

  static INLINE P Times(P v, P scale, P* log2 = nullptr) {
    if (log2) *log2 = Log2(scale);
    return v * ThreeQuartersFromRoot(Root(scale));
  }
  static INLINE P Over(P v, P scale) { return v / scale; }
};

}  // namespace
