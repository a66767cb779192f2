// scale^-beta for a pack, and 0 where the scale is 0.
#pragma once

#include <limits>

#include "arrays.h"

namespace {

template <class F>
constexpr F kInfinity = std::numeric_limits<F>::infinity();

// Subnormals count as 0, as they do in XLA.
template <class F>
INLINE Mask<F> IsZero(Pack<F> s) {
  constexpr F kLeast = std::numeric_limits<F>::min();
  return s < kLeast;
}

// s^-0.75: cubes a rough fourth root, and corrects its error e by two terms of (1 - e)^-0.75.
INLINE Pack<float> ThreeQuarters(Pack<float> s) {
  const Pack<float> root = RoughRsqrt(s * RoughRsqrt(s)), square = root * root;
  const Pack<float> e = 1 - s * square * square, cube = square * root;
  return Drop(s == kInfinity<float>, cube + cube * e * (0.75f + 0.65625f * e));
}

// s^p as 2^(p log2 s), for 0 < |p| <= 16.
INLINE Pack<float> AnyPower(Pack<float> s, float p) {
  // s = m 2^e with m within a factor sqrt(2) of 1, and log2 m is the series of atanh.
  const Pack<int32_t> bits = BitCast<int32_t>(s) & 0x7fffffff, exponent = (bits - 0x3f3504f3) >> 23;
  const Pack<float> m = BitCast<float>(bits - exponent * (1 << 23)), e = Convert<float>(exponent);
  const Pack<float> z = (m - 1) / (m + 1), zz = z * z;
  const Pack<float> log = z * (2.8853901f + zz * (0.9617967f + zz * (0.5767157f + zz * 0.4317f)));
  // The head of p has few enough bits for head * e to be exact, however large e is.
  const float head = static_cast<float>(static_cast<int>(p * 1024)) / 1024;
  const Pack<float> whole = head * e, rest = (p - head) * e + p * log;
  const Pack<float> n = (whole + rest + 0x1.8p23f) - 0x1.8p23f, f = whole - n + rest;
  const Pack<float> fraction =  // 2^f by its Taylor series
      1 + f * (0.69314718f + f * (0.24022651f + f * (0.05550411f + f * (9.618129e-3f +
          f * (1.333356e-3f + f * 1.540353e-4f)))));
  const Pack<float> clamped = Select(n < -127, Splat(-127.f), Select(n > 128, Splat(128.f), n));
  const Pack<float> power = fraction * BitCast<float>((Convert<int32_t>(clamped) + 127) << 23);
  return Select(s < kInfinity<float>, power, p < 0 ? Drop(s == s, s) : s);
}

template <class F>
class Gain {
 public:
  explicit Gain(F beta) : beta_(beta), way_(WayFor(beta)) {}

  INLINE Pack<F> operator()(Pack<F> s) const { return Drop(IsZero(s), Power(s)); }

 private:
  enum Way { kThreeQuarters, kHalf, kOne, kSeries, kLibrary };

  static Way WayFor(F beta) {
    if (beta == 0.75) return kThreeQuarters;
    if (beta == 0.5) return kHalf;
    if (beta == 1) return kOne;
    return sizeof(F) == 4 && beta != 0 && beta >= -16 && beta <= 16 ? kSeries : kLibrary;
  }

  INLINE Pack<F> Power(Pack<F> s) const {
    if constexpr (sizeof(F) == 4) {
      if (__builtin_expect(way_ == kThreeQuarters, 1)) return ThreeQuarters(s);
      if (way_ == kSeries) return AnyPower(s, -beta_);
    }
    if (way_ == kThreeQuarters) return 1 / (Sqrt(s) * Sqrt(Sqrt(s)));
    if (way_ == kHalf) return 1 / Sqrt(s);
    if (way_ == kOne) return 1 / s;
    F lanes[Pack<F>::kSize];
    Store(lanes, s);
    LibraryPower(lanes, -beta_);
    return Load(lanes);
  }

  static COLD void LibraryPower(F* lanes, double p) {
    for (int i = 0; i < Pack<F>::kSize; ++i) lanes[i] = static_cast<F>(__builtin_pow(lanes[i], p));
  }

  F beta_;
  Way way_;
};

}  // namespace
