// The block's arrays, one row of a tile at a time, with the channels last.
//
// An array with its channels first is transposed through a buffer of one such row, in the cache.
// Only the loops here know how an array is stored; the rest of the block sees float or double.
#pragma once

#include "arrays.h"
#include "pool/tiling.h"

namespace {

using lrnjax::Type;

// Calls f(T{}) for the type T in which `type` is stored, given that it is computed in F.
template <class F, class Function>
INLINE void WithStorage(Type type, Function f) {
  if constexpr (sizeof(F) == 4) {
    if (type == Type::kF16) return f(F16{});
    if (type == Type::kBF16) return f(BF16{});
  }
  f(F{});
}

// Copies integers to another width. The blocks have a fixed size so that the compiler vectorizes.
template <class From, class To>
NOINLINE void CopyIntegers(const From* __restrict from, int64_t n, To* __restrict to) {
  int64_t i = 0;
  for (; i + 64 <= n; i += 64) {
    for (int j = 0; j < 64; ++j) to[i + j] = static_cast<To>(from[i + j]);
  }
  for (; i < n; ++i) to[i] = static_cast<To>(from[i]);
}

// Memory that a later stage needs. A loop that is busy with arithmetic fetches it along the way.
struct Upcoming {
  uintptr_t address;
  int64_t width;  // of an element, in bytes

  // So many vectors from element i, into the L1 cache or, with kLocality 2, the L2.
  template <int kCount = kVectors, int kLocality = 3>
  INLINE void Fetch(int64_t i) const {
#pragma GCC unroll 4
    for (int byte = 0; byte < kCount * kBytes; byte += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(address + i * width + byte), 0, kLocality);
    }
  }
};

// Consecutive pixels. A row of winners uses only its width, and no `type`.
struct Row {
  char* data;
  int64_t size;  // elements that may be read
  int64_t width;
  Type type;

  Upcoming From(int64_t at) const {
    return {reinterpret_cast<uintptr_t>(data) + at * width, width};
  }

  // Stores f(i, pack) for each pack of the n elements from `at`.
  template <class F, class Function>
  INLINE void Get(int64_t at, int64_t n, F* to, Function f) const {
    WithStorage<F>(type, [&](auto stored) ALWAYS_INLINE {
      const Array<decltype(stored)> array(data, 0, size);
      for (int64_t i = 0; i < n; i += Pack<F>::kSize) Store(to + i, f(i, array.At(at + i)));
    });
  }

  // Writes n elements from `at`, and calls f(i, pack) for each pack.
  template <class F, class Function>
  INLINE void Put(int64_t at, int64_t n, const F* from, Function f) const {
    WithStorage<F>(type, [&](auto stored) ALWAYS_INLINE {
      const Array<decltype(stored)> array(data, 0, size);
      for (int64_t i = 0; i < n; i += Pack<F>::kSize) {
        const Pack<F> v = Load(from + i);
        array.Put(at + i, at + n, v, n), f(i, v);
      }
    });
  }

  template <class F>
  NOINLINE void Get(int64_t at, int64_t n, F* to) const {
    Get(at, n, to, [](int64_t, Pack<F> v) ALWAYS_INLINE { return v; });
  }
  template <class F>
  NOINLINE void Put(int64_t at, int64_t n, const F* from) const {
    Put(at, n, from, [](int64_t, Pack<F>) ALWAYS_INLINE {});
  }

  template <class I>
  void GetWinners(int64_t at, int64_t n, I* to) const {
    if (width == 1) return CopyIntegers(reinterpret_cast<const uint8_t*>(data) + at, n, to);
    CopyIntegers(reinterpret_cast<const int32_t*>(data) + at, n, to);
  }
  template <class I>
  void PutWinners(int64_t at, int64_t n, const I* from) const {
    if (width == 1) return CopyIntegers(from, n, reinterpret_cast<uint8_t*>(data) + at);
    CopyIntegers(from, n, reinterpret_cast<int32_t*>(data) + at);
  }
};

class Images {
 public:
  // `data` may be null. A tile spans at most `most_columns` of an image's `columns`.
  Images(const PoolJob& job, const void* data, Type type, int64_t width, int64_t rows,
         int64_t columns, int64_t most_columns, Scratch& scratch)
      : all_{static_cast<char*>(const_cast<void*>(data)),
             job.groups * job.images * rows * columns * job.channels, width, type},
        rows_(rows),
        columns_(columns),
        channels_(job.channels),
        transposed_(job.channels_first && data),
        buffer_size_(transposed_ ? Scratch::Padded(most_columns * channels_) : 0),
        buffer_(scratch.Take<char>(buffer_size_ * width)) {}

  explicit operator bool() const { return all_.data; }

  // Where to write these pixels, which Commit then completes.
  Row Open(int64_t image, int64_t row, Range columns) const {
    if (transposed_ || !all_.data) return {buffer_, buffer_size_, all_.width, all_.type};
    const int64_t at = ((image * rows_ + row) * columns_ + columns.begin) * channels_;
    return {all_.data + at * all_.width, all_.size - at, all_.width, all_.type};
  }

  void Commit(int64_t image, int64_t row, Range columns) const {
    if (transposed_) Transpose<false>(image, row, columns);
  }

  Row Read(int64_t image, int64_t row, Range columns) const {
    if (transposed_) Transpose<true>(image, row, columns);
    return Open(image, row, columns);
  }

 private:
  template <bool kRead>
  void Transpose(int64_t image, int64_t row, Range columns) const {
    const int64_t at = (image * channels_ * rows_ + row) * columns_ + columns.begin;
    if (all_.width == 1) return Transpose<kRead, uint8_t>(at, columns.Size());
    if (all_.width == 2) return Transpose<kRead, uint16_t>(at, columns.Size());
    if (all_.width == 4) return Transpose<kRead, uint32_t>(at, columns.Size());
    Transpose<kRead, uint64_t>(at, columns.Size());
  }

  // In blocks of 4 by 4, of which the last overlap the ones before. The processor cannot follow one
  // stream for each channel, so the next row is fetched here.
  template <bool kRead, class T>
  NOINLINE void Transpose(int64_t at, int64_t pixels) const {
    T *const planes = reinterpret_cast<T*>(all_.data) + at, *const row =
                                                                reinterpret_cast<T*>(buffer_);
    const int64_t channels = channels_, plane = rows_ * columns_;
    if (channels < 4 || pixels < 4) {
      for (int64_t c = 0; c < channels; ++c) {
        for (int64_t p = 0; p < pixels; ++p) {
          T &first = planes[c * plane + p], &last = row[p * channels + c];
          kRead ? last = first : first = last;
        }
      }
      return;
    }
    const Upcoming below{reinterpret_cast<uintptr_t>(planes) + columns_ * sizeof(T), sizeof(T)};
    for (int64_t i = 0; i < channels; i += 4) {
      for (int64_t j = 0; j < pixels; j += 4) {
        const int64_t c = Min(i, channels - 4), p = Min(j, pixels - 4);
        T *const first = planes + c * plane + p, *const last = row + p * channels + c;
        below.Fetch<1, 2>((c + j / 4 % 4) * plane + j / 16 * 16 + 15);
        kRead ? Block(first, plane, last, channels) : Block(last, channels, first, plane);
      }
    }
  }

  template <class T>
  static INLINE void Block(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) {
    using V = Vector<T, 4 * sizeof(T)>;
    const auto line = [&](int i) ALWAYS_INLINE { return ::Read<V>(from + i * from_pitch); };
    const auto low = [](V a, V b) ALWAYS_INLINE { return V{a[0], b[0], a[1], b[1]}; };
    const auto high = [](V a, V b) ALWAYS_INLINE { return V{a[2], b[2], a[3], b[3]}; };
    const V a = low(line(0), line(2)), b = low(line(1), line(3));
    const V c = high(line(0), line(2)), d = high(line(1), line(3));
    Write(to, low(a, b)), Write(to + to_pitch, high(a, b));
    Write(to + 2 * to_pitch, low(c, d)), Write(to + 3 * to_pitch, high(c, d));
  }

  const Row all_;
  const int64_t rows_, columns_, channels_;
  const bool transposed_;
  const int64_t buffer_size_;
  char* const buffer_;
};

// Makes the Images of a pass, whose tiles span at most so many columns of x and of y.
template <class F>
struct ImageMaker {
  const PoolJob& job;
  int64_t input_columns, output_columns;
  Scratch& scratch;

  Images Input(const void* data) const {
    return {job,           data,   job.type, Width(), job.rows.inputs, job.columns.inputs,
            input_columns, scratch};
  }
  Images Output(const void* data) const { return Output(data, job.type, Width()); }
  Images Pooled() const { return Output(job.pooled, Type::kF32, sizeof(F)); }
  Images Winners() const { return Output(job.winners, job.type, job.wide_winners ? 4 : 1); }

  Images Output(const void* data, Type type, int64_t width) const {
    return {job, data, type, width, job.rows.outputs, job.columns.outputs, output_columns, scratch};
  }
  int64_t Width() const {
    return job.type == Type::kF16 || job.type == Type::kBF16 ? 2 : sizeof(F);
  }
};

}  // namespace
