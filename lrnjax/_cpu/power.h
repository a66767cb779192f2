// scale^-beta for a pack.
#pragma once

#include <limits>

#include "arrays.h"

namespace {

template <class F>
constexpr F kInfinity = std::numeric_limits<F>::infinity();

// Subnormals count as 0, as they do in XLA.
template <class F>
constexpr F kLeast = std::numeric_limits<F>::min();
template <class F>
INLINE Mask<F> IsZero(Pack<F> s) {
  return Keep(BitCast<Int<F>>(Splat(kInfinity<F>)), s) == 0;  // no bit of the exponent is set
}

// s^-0.75 is FromRoot(Root(s)): two steps, so that a loop can overlap the slow first one. It cubes
// a rough s^-0.25, and corrects that by how far its square is from s^-0.5. At infinity the
// correction is NaN, which becomes 0. The constants centre the error, which is below 6e-7.
#ifdef __AVX512F__  // square roots are slow at this width, and the rough ones have 14 bits
INLINE Pack<float> Root(Pack<float> s) {
  const Pack<float> rough = RoughRsqrt(s), root = s * rough;
  return Select(s == kInfinity<float>, s, root * (1.5f - 0.5f * (root * rough)));
}
#else
INLINE Pack<float> Root(Pack<float> s) { return Sqrt(s); }
#endif
INLINE Pack<float> FromRoot(Pack<float> root) {
  const Pack<float> rough = RoughRsqrt(root), square = rough * rough;
  return square * rough * NanToZero(2.5000002f - 1.5f * (root * square));
}

// log2 s as a whole `exponent` plus a `rest` of at most 1/2. It is finite whatever s is.
struct Logarithm {
  Pack<float> exponent, rest;

  INLINE explicit Logarithm(Pack<float> s) {
    // s = m 2^e with m within a factor sqrt(2) of 1, and log2 m is the series of atanh.
    const Bits bits = BitCast<uint32_t>(s);
    const Pack<int32_t> e = BitCast<int32_t>(bits - 0x3f3504f3) >> 23;
    const Pack<float> m = BitCast<float>(bits - (BitCast<uint32_t>(e) << 23));
    const Pack<float> z = (m - 1) / (m + 1), zz = z * z;
    exponent = Convert<float>(e);
    rest = z * (2.8853901f + zz * (0.9617967f + zz * (0.5767157f + zz * 0.4317f)));
  }
};

// Whether any lane is above `limit`.
INLINE bool AnyAbove(Bits a, uint32_t limit) {
  const auto max = [](auto l, auto r) ALWAYS_INLINE { return l > r ? l : r; };
  const Vector<uint32_t> most = max(max(a.v[0], a.v[1]), max(a.v[2], a.v[3]));
#if defined(__AVX512F__)
  return _mm512_cmpgt_epu32_mask((__m512i)most, _mm512_set1_epi32(limit));
#elif defined(X86)
  return X86(movemask_ps)((Vector<float>)(most > limit));
#else
  return Fold<uint32_t, kBytes>(most, max) > limit;
#endif
}

// s^p as 2^(p log2 s), for 0 < |p| <= 16. It is 0 where s is 0.
class AnyPower {
 public:
  explicit AnyPower(float p) : p_(p), head_(static_cast<float>(static_cast<int>(p * 1024)) / 1024) {
    const float size = p < 0 ? -p : p;
    const uint32_t reach = static_cast<uint32_t>(124 / (size > 1 ? size : 1)) << 23;
    least_ = 0x3f800000 - reach, span_ = 2 * reach;
  }

  INLINE Pack<float> operator()(Pack<float> s, Logarithm log) const {
    // The head of p has few enough bits for head * exponent to be exact.
    const Pack<float> whole = head_ * log.exponent;
    const Pack<float> rest = (p_ - head_) * log.exponent + p_ * log.rest;
    const Pack<float> rounded = whole + rest + 0x1.8p23f;  // n is in its low bits
    const Pack<float> n = rounded - 0x1.8p23f, f = whole - n + rest;
    const Pack<float> fraction =  // 2^f by its Taylor series
        1 +
        f * (0.69314718f +
             f * (0.24022651f +
                  f * (0.05550411f + f * (9.618129e-3f + f * (1.333356e-3f + f * 1.540353e-4f)))));
    // Fast path: s and its power are both positive normal numbers.
    if (__builtin_expect(!AnyAbove(BitCast<uint32_t>(s) - least_, span_), 1)) {
      return BitCast<float>(BitCast<uint32_t>(fraction) + (BitCast<uint32_t>(rounded) << 23));
    }
    const Pack<float> clamped = Select(n < -127, Splat(-127.f), Select(n > 128, Splat(128.f), n));
    const Pack<float> power = fraction * BitCast<float>((Convert<int32_t>(clamped) + 127) << 23);
    const Pack<float> nan_if_negative = BitCast<float>(BitCast<int32_t>(power) | (s < 0));
    const Pack<float> at_infinity = p_ < 0 ? Drop(s == s, s) : s;  // and NaN for NaN
    return Drop(IsZero(s), Select(s < kInfinity<float>, nan_if_negative, at_infinity));
  }

 private:
  float p_, head_;
  uint32_t least_, span_;  // the fast path's range, in the bits of s
};

#ifdef __AVX2__
// s^p for |p| <= 1 with no logarithm, in about two thirds of the instructions. With s = (1 + t)
// 2^e, it is a polynomial in t times 2^(p e), from two tables of eight. The error is below 8e-7.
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
    for (int j = kTerms - 2; j >= 0; --j) {  // multiplied out
      for (int i = j; i < kTerms - 1; ++i) c[i] -= kNodes[j] * c[i + 1];
    }
    for (int i = 0; i < kTerms; ++i) terms_[i] = static_cast<float>(c[i]);
    for (int i = 0; i < 8; ++i) {
      fine_[i] = static_cast<float>(__builtin_exp2(p * i));
      coarse_[i] = static_cast<float>(__builtin_exp2(p * 8 * (i - 4)));
    }
  }

  // Each lane that the tables do not reach, outside 2^-32 to 2^32, gets `otherwise()`.
  template <class Otherwise>
  INLINE Pack<float> operator()(Pack<float> s, Otherwise otherwise) const {
    constexpr uint32_t kFirst = (127 - 32) << 23, kSpan = (64 << 23) - 1;
    const Bits bits = BitCast<uint32_t>(s) - kFirst;
    const Pack<float> t = BitCast<float>((bits & 0x7fffff) | 0x3f800000) - 1;
    Pack<float> sum = Splat(terms_[kTerms - 1]);
#pragma GCC unroll 8
    for (int i = kTerms - 2; i >= 0; --i) sum = sum * t + terms_[i];
    const Pack<float> power = (1 + t * sum) * (Look(fine_, bits >> 23) * Look(coarse_, bits >> 26));
    if (__builtin_expect(!AnyAbove(bits, kSpan), 1)) return power;
    return Select(bits > kSpan, otherwise(), power);
  }

 private:
  static constexpr int kTerms = 8;

  // table[index % 8]
  static INLINE Pack<float> Look(const float* table, Bits index) {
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

template <class F>
COLD void LibraryPower(F* lanes, double p) {
  for (int i = 0; i < Pack<F>::kSize; ++i) lanes[i] = static_cast<F>(__builtin_pow(lanes[i], p));
}

INLINE Pack<float> Log2(Pack<float> s) {
  const Logarithm log(s);
  return log.exponent + log.rest;
}
inline COLD Pack<double> Log2(Pack<double> s) {
  double lanes[Pack<double>::kSize];
  Store(lanes, s);
  for (double& v : lanes) v = v > 0 && v < kInfinity<double> ? __builtin_log2(v) : 0;
  return Load(lanes);
}

// Multiplies by scale^-beta, in the fastest way for this beta.
template <class F>
class Power {
  using P = Pack<F>;

 public:
  // Above 1 the power can leave the range when the product does not, so it goes in two halves.
  explicit Power(F beta)
      : halves_(beta > 1 || beta < -1),
        p_(halves_ ? -beta / 2 : -beta),
        method_(MethodFor(p_)),
        series_(method_ == kSeries ? p_ : 1) {
#ifdef __AVX2__
    has_table_ = method_ == kSeries && !halves_;
    if (has_table_) table_ = TabledPower(p_);
#endif
  }

  bool CallsLibrary() const { return method_ == kLibrary; }

  // v * scale^-beta, and 0 where the scale is 0. `log2` gets the scale's logarithm, or some finite
  // number where it has none. A loop is faster if it can promise kNoLibrary.
  template <bool kNoLibrary = false>
  INLINE P Times(P v, P scale, P* log2 = nullptr) const {
    P power = Factor<kNoLibrary>(scale, log2);
    if (__builtin_expect(halves_, 0)) {
      power = Select(power == kInfinity<F>, Splat(std::numeric_limits<F>::max()), power);
      v = v * power;
    }
    return v * power;
  }

 private:
  enum Method { kThreeQuarters, kSquareRoot, kSeries, kLibrary };

  static Method MethodFor(F p) {
    if (p == -0.75) return kThreeQuarters;
    if (p == -0.5) return kSquareRoot;
    return sizeof(F) == 4 && p != 0 && p >= -8 && p <= 8 ? kSeries : kLibrary;
  }

  template <bool kNoLibrary>
  INLINE P Factor(P s, P* log2) const {
    if constexpr (sizeof(F) == 4) {
#ifdef __AVX2__
      if (has_table_ && !log2)
        return table_(s, [&]() ALWAYS_INLINE { return series_(s, Logarithm(s)); });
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
      if constexpr (sizeof(F) == 4) {
        power = FromRoot(Root(s));
      } else {
        power = 1 / (Sqrt(s) * Sqrt(Sqrt(s)));
      }
    } else if (kNoLibrary || __builtin_expect(method_ == kSquareRoot, 1)) {
      power = 1 / Sqrt(s);
    } else {
      F lanes[P::kSize];
      Store(lanes, s);
      LibraryPower(lanes, p_);
      power = Load(lanes);
    }
    return Drop(IsZero(s), power);
  }

  bool halves_;
  F p_;
  Method method_;
  AnyPower series_;
#ifdef __AVX2__
  bool has_table_;
  TabledPower table_;
#endif
};

// Calls loop(gain), with the fastest function gain(s) for this beta. Callers drop
// its result where s is 0.
template <class F, class Loop>
INLINE void WithGain(F beta, Loop loop) {
  using P = Pack<F>;
  if constexpr (sizeof(F) == 4) {
    if (beta == 0.75) return loop([](P s) ALWAYS_INLINE { return FromRoot(Root(s)); });
    if (beta != 0.5 && beta != 0 && beta >= -16 && beta <= 16) {
      return loop([power = AnyPower(-beta)](P s) ALWAYS_INLINE { return power(s, Logarithm(s)); });
    }
  } else if (beta == 0.75) {
    return loop([](P s) ALWAYS_INLINE { return 1 / (Sqrt(s) * Sqrt(Sqrt(s))); });
  }
  if (beta == 0.5) return loop([](P s) ALWAYS_INLINE { return 1 / Sqrt(s); });
  loop([=](P s) ALWAYS_INLINE {
    F lanes[P::kSize];
    Store(lanes, s);
    LibraryPower(lanes, -beta);
    return Load(lanes);
  });
}

}  // namespace
