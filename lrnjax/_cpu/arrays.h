// Loads and stores packs: converts the 16-bit types, and stays inside an array at its ends.
#pragma once

#include "job.h"
#include "simd.h"

namespace {

struct F16 {
  uint16_t bits;
};
struct BF16 {
  uint16_t bits;
};

// The type that T is computed in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Returns `f(T{})` for the C++ type T of `type`.
template <class Function>
auto WithType(lrnjax::Type type, Function f) {
  switch (type) {
    case lrnjax::Type::kF16:
      return f(F16{});
    case lrnjax::Type::kBF16:
      return f(BF16{});
    case lrnjax::Type::kF32:
      return f(float{});
    default:
      return f(double{});
  }
}

template <class V>
INLINE V Read(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}
template <class V>
INLINE void Write(void* p, V v) {
  std::memcpy(p, &v, sizeof v);
}

template <class T>
INLINE Pack<T> Load(const T* p) {
  return EACH(T, Read<Vector<T>>(p + u * Pack<T>::kLanes));
}
template <class T>
INLINE void Store(T* p, Pack<T> a) {
#pragma GCC unroll 4
  for (int u = 0; u < kVectors; ++u) Write(p + u * Pack<T>::kLanes, a.v[u]);
}

using Bits = Pack<uint32_t>;
using Words = Vector<uint16_t, kBytes / 2>;  // as many lanes as a vector of floats
constexpr int kLanes32 = Bits::kLanes;

// LoadWords widens 16-bit words to 32-bit lanes, and StoreWords narrows them again.
INLINE Bits LoadWords(const uint16_t* p) {
#if defined(__AVX512F__)
  return EACH(uint32_t, _mm512_cvtepu16_epi32(Read<__m256i>(p + u * kLanes32)));
#elif defined(__AVX2__)
  return EACH(uint32_t, _mm256_cvtepu16_epi32(Read<__m128i>(p + u * kLanes32)));
#elif defined(__aarch64__)
  return EACH(uint32_t, vmovl_u16(Read<uint16x4_t>(p + u * kLanes32)));
#else
  return EACH(uint32_t, __builtin_convertvector(Read<Words>(p + u * kLanes32), Vector<uint32_t>));
#endif
}
INLINE void StoreWords(uint16_t* p, Bits a) {
#if defined(__AVX2__) && !defined(__AVX512F__)
#pragma GCC unroll 4
  for (int u = 0; u < kVectors; u += 2) {
    const __m256i packed = _mm256_packus_epi32((__m256i)a.v[u], (__m256i)a.v[u + 1]);
    Write(p + u * kLanes32, _mm256_permute4x64_epi64(packed, 0xd8));
  }
#elif defined(__aarch64__)
#pragma GCC unroll 4
  for (int u = 0; u < kVectors; ++u) Write(p + u * kLanes32, vmovn_u32(a.v[u]));
#else
#pragma GCC unroll 4
  for (int u = 0; u < kVectors; ++u) {
    Write(p + u * kLanes32, __builtin_convertvector(a.v[u], Words));
  }
#endif
}

INLINE Pack<float> Load(const BF16* p) { return BitCast<float>(LoadWords(&p->bits) << 16); }
INLINE void Store(BF16* p, Pack<float> a) {
  const Bits bits = BitCast<uint32_t>(a);
  const Bits nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
  StoreWords(&p->bits, Select(a == a, nearest_even >> 16, Splat<uint32_t>(0x7fc0)));
}

#if defined(__AVX512F__)
INLINE Pack<float> Load(const F16* p) {
  return EACH(float, _mm512_cvtph_ps(Read<__m256i>(p + u * kLanes32)));
}
INLINE void Store(F16* p, Pack<float> a) {
#pragma GCC unroll 4
  for (int u = 0; u < kVectors; ++u) Write(p + u * kLanes32, _mm512_cvtps_ph(a.v[u], 0));
}
#elif defined(__AVX2__)
INLINE Pack<float> Load(const F16* p) {
  return EACH(float, _mm256_cvtph_ps(Read<__m128i>(p + u * kLanes32)));
}
INLINE void Store(F16* p, Pack<float> a) {
#pragma GCC unroll 4
  for (int u = 0; u < kVectors; ++u) Write(p + u * kLanes32, _mm256_cvtps_ph(a.v[u], 0));
}
#elif defined(__aarch64__)
INLINE Pack<float> Load(const F16* p) {
  return EACH(float, vcvt_f32_f16(Read<float16x4_t>(p + u * kLanes32)));
}
INLINE void Store(F16* p, Pack<float> a) {
#pragma GCC unroll 4
  for (int u = 0; u < kVectors; ++u) Write(p + u * kLanes32, vcvt_f16_f32(a.v[u]));
}
#else  // no instruction converts float16, so work on the bits
constexpr uint32_t kRebias = (127 - 15) << 23;  // float32's exponent bias minus float16's

INLINE Pack<float> Load(const F16* p) {
  const Bits word = LoadWords(&p->bits);
  const Bits magnitude = word & 0x7fff;
  const Pack<float> subnormal = Convert<float>(BitCast<int32_t>(magnitude)) * 0x1p-24f;
  const Bits normal = (magnitude << 13) + kRebias + Keep(magnitude > 0x7bff, Splat(kRebias));
  const Bits bits = Select(magnitude < 0x400, BitCast<uint32_t>(subnormal), normal);
  return BitCast<float>(bits | (word & 0x8000) << 16);
}
INLINE void Store(F16* p, Pack<float> a) {
  const Bits bits = BitCast<uint32_t>(a);
  const Bits magnitude = bits & 0x7fffffff;
  const Pack<float> size = BitCast<float>(magnitude);
  // Adding 0.5 rounds to a multiple of 2^-24, and leaves that multiple in the low bits.
  const Bits subnormal = BitCast<uint32_t>(size + 0.5f) & 0x7ff;
  const Bits normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits infinity_or_nan = Select(a == a, Splat<uint32_t>(0x7c00), Splat<uint32_t>(0x7e00));
  const Bits finite = Select(size < 0x1p-14f, subnormal, normal);
  const Bits word = Select(size < 0x1p16f, finite, infinity_or_nan);
  StoreWords(&p->bits, word | ((bits >> 16) & 0x8000));
}
#endif

// A flat array that is never read or written beyond its ends.
template <class T>
struct Array {
  using F = Wide<T>;
  static constexpr int kSize = Pack<F>::kSize;
  T* data;
  int64_t size;
  uint64_t starts;  // a pack that starts below this index lies wholly inside

  // Row `group` of `all`, whose rows have `size` elements. If `all` is null, so is `data`.
  Array(const void* all, int64_t group, int64_t size)
      : data(all ? static_cast<T*>(const_cast<void*>(all)) + group * size : nullptr),
        size(size),
        starts(Max(0, size - kSize + 1)) {}

  // Loads the pack at i, with zeros outside the array. With kWhole, the caller has checked that
  // the pack lies inside.
  template <bool kWhole = false>
  INLINE Pack<F> At(int64_t i) const {
    T padded[kSize];
    const bool inside = kWhole || __builtin_expect(static_cast<uint64_t>(i) < starts, 1);
    return Load(inside ? data + i : Pad(data, size, i, padded));
  }

  // Prefetches the pack at i. The hardware's prefetcher falls behind in loops with this much
  // arithmetic per cache line.
  INLINE void Prefetch(int64_t i) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(data) + i * sizeof(T);
    for (unsigned byte = 0; byte < kSize * sizeof(T); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + byte));
    }
  }

  // Stores the pack at i, but nothing from `end` on. Prefetches `next` elements ahead.
  template <bool kWhole = false>
  INLINE void Put(int64_t i, int64_t end, Pack<F> a, int64_t next) const {
    Prefetch(i + next);
    T whole[kSize];
    const bool inside = kWhole || __builtin_expect(i <= end - kSize, 1);
    Store(inside ? data + i : whole, a);
    if (!inside) std::memcpy(data + i, whole, (end - i) * sizeof(T));
  }

  // Copies the pack at i into `padded`, with zeros outside the array.
  static COLD const T* Pad(const T* data, int64_t size, int64_t i, T* padded) {
    const int64_t begin = Max(i, 0);
    const int64_t end = Min(i + kSize, size);
    std::memset(padded, 0, kSize * sizeof(T));
    if (begin < end) std::memcpy(padded + (begin - i), data + begin, (end - begin) * sizeof(T));
    return padded;
  }
};

}  // namespace
