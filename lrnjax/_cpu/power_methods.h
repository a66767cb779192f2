// The ways to raise a pack to a power. power.h chooses among them. Each needs s and its power to
// be positive normal numbers.
#pragma once

#include "lanes.h"

namespace {

// s^-0.75 is ThreeQuartersFromRoot(Root(s)). These are two functions so that a loop can start the
// slow square root an iteration early.
#ifdef __AVX512F__  // square roots are slow at this width, so refine the 14-bit estimate
INLINE Pack<float> Root(Pack<float> s) {
  const Pack<float> rough = RoughRsqrt(s);
  const Pack<float> root = s * rough;
  return root * (1.5f - 0.5f * (root * rough));
}
#else
INLINE Pack<float> Root(Pack<float> s) { return Sqrt(s); }
#endif
INLINE Pack<double> Root(Pack<double> s) { return Sqrt(s); }

// Cubes an estimate of s^-0.25, and corrects that by how far its square is from s^-0.5. The
// constants centre the error, which is below 6e-7.
INLINE Pack<float> ThreeQuartersFromRoot(Pack<float> root) {
  const Pack<float> rough = RoughRsqrt(root);
  const Pack<float> square = rough * rough;
  return square * rough * (2.5000002f - 1.5f * (root * square));
}
INLINE Pack<double> ThreeQuartersFromRoot(Pack<double> root) { return 1 / (root * Sqrt(root)); }

// log2 s as a whole `exponent` plus a `rest` of at most 1/2.
struct Logarithm {
  Pack<float> exponent, rest;

  INLINE explicit Logarithm(Pack<float> s) {
    // s = m 2^e with m within a factor sqrt(2) of 1, and log2 m is the series of atanh.
    constexpr uint32_t kRootOfHalf = 0x3f3504f3;
    const Bits bits = BitCast<uint32_t>(s);
    const Pack<int32_t> e = BitCast<int32_t>(bits - kRootOfHalf) >> 23;
    const Pack<float> m = BitCast<float>(bits - (BitCast<uint32_t>(e) << 23));
    const Pack<float> z = (m - 1) / (m + 1);
    const Pack<float> zz = z * z;
    exponent = Convert<float>(e);
    rest = z * (2.8853901f + zz * (0.9617967f + zz * (0.5767157f + zz * 0.4317f)));
  }
};

INLINE Pack<float> Log2(Pack<float> s) {
  const Logarithm log(s);
  return log.exponent + log.rest;
}
inline COLD Pack<double> Log2(Pack<double> s) {
  double lanes[Pack<double>::kSize];
  Store(lanes, s);
  for (double& v : lanes) v = __builtin_log2(v);
  return Load(lanes);
}

// Whether any lane is above `limit`.
INLINE bool AnyAbove(Bits a, uint32_t limit) {
  const auto max = [](auto left, auto right) ALWAYS_INLINE { return left > right ? left : right; };
  const Vector<uint32_t> most = max(max(a.v[0], a.v[1]), max(a.v[2], a.v[3]));
#if defined(__AVX512F__)
  return _mm512_cmpgt_epu32_mask((__m512i)most, _mm512_set1_epi32(limit));
#elif defined(X86)
  return X86(movemask_ps)((Vector<float>)(most > limit));
#elif defined(__aarch64__)
  return vmaxvq_u32(most) > limit;
#else
  return Fold<uint32_t, kBytes>(most, max) > limit;
#endif
}

constexpr uint32_t kBitsOfOne = 0x3f800000;

// s^p as 2^(p log2 s), for 0 < |p| <= kLargestExponent.
class SeriesPower {
 public:
  static constexpr float kLargestExponent = 16;  // the error grows with |p|

  SeriesPower() = default;
  explicit SeriesPower(float p)
      : p_(p), head_(static_cast<float>(static_cast<int>(p * 1024)) / 1024) {}

  INLINE Pack<float> operator()(Logarithm log) const {
    // Split p log2 s into a whole n and a fraction f. The head of p has few enough bits for
    // head * exponent to be exact.
    const Pack<float> exact = head_ * log.exponent;
    const Pack<float> rest = (p_ - head_) * log.exponent + p_ * log.rest;
    const Pack<float> rounded = exact + rest + 0x1.8p23f;  // n is in its low bits
    const Pack<float> n = rounded - 0x1.8p23f;
    const Pack<float> two_to_f = Exp2(exact - n + rest);
    // Add n to the exponent's bits.
    return BitCast<float>(BitCast<uint32_t>(two_to_f) + (BitCast<uint32_t>(rounded) << 23));
  }

 private:
  // 2^f for |f| <= 1/2, by its Taylor series.
  static INLINE Pack<float> Exp2(Pack<float> f) {
    const Pack<float> tail = 9.618129e-3f + f * (1.333356e-3f + f * 1.540353e-4f);
    return 1 + f * (0.69314718f + f * (0.24022651f + f * (0.05550411f + f * tail)));
  }

  float p_ = 0, head_ = 0;
};

#ifdef __AVX2__
// s^p for |p| <= 1 with no logarithm, in about two thirds of SeriesPower's instructions. With
// s = (1 + t) 2^e, it is a polynomial in t times 2^(p e), which comes from two tables of eight.
// The error is below 8e-7.
class TabledPower {
 public:
  TabledPower() = default;
  explicit TabledPower(double p) {
    // Interpolates ((1 + t)^p - 1) / t in Newton's form. With 0, these are Chebyshev's nine nodes,
    // stretched to reach both ends.
    constexpr double kNodes[kTerms] = {0.060307, 0.173648, 0.326352, 0.5,
                                       0.673648, 0.826352, 0.939693, 1.0};
    double c[kTerms];
    for (int i = 0; i < kTerms; ++i) c[i] = (__builtin_pow(1 + kNodes[i], p) - 1) / kNodes[i];
    for (int j = 1; j < kTerms; ++j) {
      for (int i = kTerms - 1; i >= j; --i) c[i] = (c[i] - c[i - 1]) / (kNodes[i] - kNodes[i - j]);
    }
    // Multiply Newton's form out, into the coefficients of the powers of t.
    for (int j = kTerms - 2; j >= 0; --j) {
      for (int i = j; i < kTerms - 1; ++i) c[i] -= kNodes[j] * c[i + 1];
    }
    for (int i = 0; i < kTerms; ++i) terms_[i] = static_cast<float>(c[i]);
    for (int i = 0; i < 8; ++i) {
      fine_[i] = static_cast<float>(__builtin_exp2(p * i));
      coarse_[i] = static_cast<float>(__builtin_exp2(p * 8 * (i - 4)));
    }
  }

  // The tables reach from 2^-32 to 2^32. Lanes outside that come from `series`.
  INLINE Pack<float> operator()(Pack<float> s, const SeriesPower& series) const {
    constexpr uint32_t kFirst = kBitsOfOne - (32 << 23);
    constexpr uint32_t kSpan = (64 << 23) - 1;
    const Bits bits = BitCast<uint32_t>(s) - kFirst;
    const Pack<float> t = BitCast<float>((bits & 0x7fffff) | kBitsOfOne) - 1;
    Pack<float> sum = Splat(terms_[kTerms - 1]);
#pragma GCC unroll 8
    for (int i = kTerms - 2; i >= 0; --i) sum = sum * t + terms_[i];
    const Pack<float> of_exponent = LookUp(fine_, bits >> 23) * LookUp(coarse_, bits >> 26);
    const Pack<float> power = (1 + t * sum) * of_exponent;
    if (__builtin_expect(!AnyAbove(bits, kSpan), 1)) return power;
    return Select(bits > kSpan, series(Logarithm(s)), power);
  }

 private:
  static constexpr int kTerms = 8;

  // table[index % 8]
  static INLINE Pack<float> LookUp(const float* table, Bits index) {
    const __m256 eight = _mm256_loadu_ps(table);
#ifdef __AVX512F__
    const __m512 twice = _mm512_castpd_ps(_mm512_broadcast_f64x4(_mm256_castps_pd(eight)));
    return EACH(float, _mm512_permutexvar_ps((__m512i)index.v[u], twice));
#else
    return EACH(float, _mm256_permutevar8x32_ps(eight, (__m256i)index.v[u]));
#endif
  }

  float terms_[kTerms] = {}, fine_[8] = {}, coarse_[8] = {};
};
#endif

// s^p by the C library, a lane at a time.
template <class F>
COLD void LibraryPower(F* lanes, double p) {
  for (int i = 0; i < Pack<F>::kSize; ++i) lanes[i] = static_cast<F>(__builtin_pow(lanes[i], p));
}

}  // namespace
