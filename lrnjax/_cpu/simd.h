// A pack is four SIMD vectors that act as one, of the width that this file is compiled for.
// An operation on a pack is four independent instructions, which hides their latency.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifdef __NO_INLINE__  // an unoptimized build, as for the sanitizers, compiles far faster without it
#define ALWAYS_INLINE
#else
#define ALWAYS_INLINE __attribute__((always_inline))
#endif
#define INLINE inline ALWAYS_INLINE
#define NOINLINE __attribute__((noinline))
#define COLD __attribute__((noinline, cold))

// Internal linkage, or the linker could give the baseline code an AVX-512 copy of a function.
namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
constexpr int kVectors = 4;

INLINE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T, int bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(bytes)));
};
template <class T, int bytes = kBytes>
using Vector = typename VectorOf<T, bytes>::Type;

template <class T>
struct Pack {
  using Scalar = T;
  static constexpr int kLanes = kBytes / sizeof(T), kSize = kVectors * kLanes;
  Vector<T> v[kVectors];
};

// The integer as wide as T. A mask is a pack of these, each 0 or -1.
template <class T>
using Int = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
template <class T>
using Mask = Pack<Int<T>>;

// Builds a pack from f(0) to f(3). In EACH's expression, `u` is the index of the vector.
template <class T, class Function>
INLINE Pack<T> Each(Function f) {
  static_assert(kVectors == 4);
  return {{(Vector<T>)f(0), (Vector<T>)f(1), (Vector<T>)f(2), (Vector<T>)f(3)}};
}
#define EACH(T, expression) Each<T>([&](int u) ALWAYS_INLINE { return expression; })

#define OPERATOR(op, Result)                                       \
  template <class T>                                               \
  INLINE auto operator op(Pack<T> a, Pack<T> b) {                  \
    return EACH(Result, a.v[u] op b.v[u]);                         \
  }                                                                \
  template <class T>                                               \
  INLINE auto operator op(Pack<T> a, typename Pack<T>::Scalar b) { \
    return EACH(Result, a.v[u] op b);                              \
  }                                                                \
  template <class T>                                               \
  INLINE auto operator op(typename Pack<T>::Scalar a, Pack<T> b) { \
    return EACH(Result, a op b.v[u]);                              \
  }
OPERATOR(+, T)
OPERATOR(-, T)
OPERATOR(*, T)
OPERATOR(/, T)
OPERATOR(&, T)
OPERATOR(|, T)
OPERATOR(<<, T)
OPERATOR(>>, T)
OPERATOR(<, Int<T>)
OPERATOR(>, Int<T>)
OPERATOR(<=, Int<T>)
OPERATOR(>=, Int<T>)
OPERATOR(==, Int<T>)
#undef OPERATOR

template <class To, class T>
INLINE Pack<To> BitCast(Pack<T> a) {
  return EACH(To, a.v[u]);
}
template <class To, class T>
INLINE Pack<To> Convert(Pack<T> a) {
  return EACH(To, __builtin_convertvector(a.v[u], Vector<To>));
}
template <class T>
INLINE Pack<T> Splat(T value) {
  return EACH(T, value - Vector<T>{});
}

// Keep zeroes the lanes outside the mask, and Drop those inside. They clear the bits, because
// multiplying by 0 would let a NaN through.
template <class T>
INLINE Pack<T> Keep(Mask<T> m, Pack<T> a) {
  return EACH(T, m.v[u] & (Vector<Int<T>>)a.v[u]);
}
template <class T>
INLINE Pack<T> Drop(Mask<T> m, Pack<T> a) {
  return EACH(T, ~m.v[u] & (Vector<Int<T>>)a.v[u]);
}
template <class T>
INLINE Pack<T> Select(Mask<T> m, Pack<T> a, Pack<T> b) {
  return EACH(T, m.v[u] ? a.v[u] : b.v[u]);
}

// Reduces a vector to one value, by applying f to its two halves until one lane is left.
template <class T, int bytes, class Function>
INLINE T Fold(Vector<T, bytes> v, Function f) {
  if constexpr (bytes == sizeof(T)) {
    return v[0];
  } else {
    Vector<T, bytes / 2> halves[2];
    std::memcpy(halves, &v, bytes);
    return Fold<T, bytes / 2>(f(halves[0], halves[1]), f);
  }
}
template <class T>
INLINE T Total(Pack<T> a) {
  const Vector<T> sum = a.v[0] + a.v[1] + (a.v[2] + a.v[3]);
  return Fold<T, kBytes>(sum, [](auto left, auto right) { return left + right; });
}

// Scalar overloads, so that one formula works on a pack and on a scalar.
INLINE bool All(bool mask) { return mask; }
template <class T>
INLINE T Select(bool mask, T a, T b) {
  return mask ? a : b;
}
INLINE float Sqrt(float a) { return __builtin_sqrtf(a); }
INLINE double Sqrt(double a) { return __builtin_sqrt(a); }

#if defined(__AVX512F__)
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
#elif defined(__SSE2__)
#define X86(name) _mm_##name
#endif

#if defined(X86)
INLINE Pack<float> Sqrt(Pack<float> a) { return EACH(float, X86(sqrt_ps)(a.v[u])); }
INLINE Pack<double> Sqrt(Pack<double> a) { return EACH(double, X86(sqrt_pd)(a.v[u])); }
#elif defined(__aarch64__)
INLINE Pack<float> Sqrt(Pack<float> a) { return EACH(float, vsqrtq_f32(a.v[u])); }
INLINE Pack<double> Sqrt(Pack<double> a) { return EACH(double, vsqrtq_f64(a.v[u])); }
#else
template <class T>
INLINE Pack<T> Sqrt(Pack<T> a) {
  for (Vector<T>& v : a.v) {
    for (int lane = 0; lane < Pack<T>::kLanes; ++lane) v[lane] = Sqrt(v[lane]);
  }
  return a;
}
#endif

// The maximum, or b if either is NaN. GCC does not pick x86's max instruction by itself.
template <class V>
INLINE V Larger(V a, V b) {
#ifdef X86
  if constexpr (std::is_same_v<V, Vector<float>>) return X86(max_ps)(a, b);
#endif
  return a > b ? a : b;
}

// The minimum, likewise.
template <class V>
INLINE V Smaller(V a, V b) {
#ifdef X86
  if constexpr (std::is_same_v<V, Vector<float>>) return X86(min_ps)(a, b);
#endif
  return a < b ? a : b;
}

// Whether one vector of a mask is set in all its lanes.
template <class V>
INLINE bool AllLanes(V mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask) == 0xffff;
#elif defined(X86)
  return X86(movemask_ps)((Vector<float>)mask) == (1 << kBytes / 4) - 1;
#elif defined(__aarch64__)
  return vminvq_u32((uint32x4_t)mask);
#else
  return Fold<int32_t, kBytes>((Vector<int32_t>)mask, [](auto a, auto b) { return a & b; });
#endif
}
template <class T>
INLINE bool All(Pack<T> mask) {
  return AllLanes(mask.v[0] & mask.v[1] & mask.v[2] & mask.v[3]);
}

// 1 / sqrt(a), to 11 bits or more. A finite `a` must be below 2^126.
INLINE Pack<float> RoughRsqrt(Pack<float> a) {
#if defined(__AVX512F__)
  return EACH(float, _mm512_rsqrt14_ps(a.v[u]));
#elif defined(X86)
  return EACH(float, X86(rsqrt_ps)(a.v[u]));
#elif defined(__aarch64__)
  // NEON's estimate has only 8 bits, so take a Newton step. Its instruction keeps 0 and infinity.
  const Pack<float> estimate = EACH(float, vrsqrteq_f32(a.v[u]));
  const Pack<float> square = estimate * estimate;
  return estimate * EACH(float, vrsqrtsq_f32(a.v[u], square.v[u]));
#else
  return 1 / Sqrt(a);
#endif
}

}  // namespace
