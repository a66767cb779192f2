// The fused LRN-pool's arrays, handed out one row of a tile at a time, with the channels last.
//
// An array with its channels first is transposed through a buffer of one such row, in the cache.
#pragma once

#include "pool/rows.h"
#include "pool/tiling.h"
#include "pool/transpose.h"

namespace {

using lrnjax::kCacheLine;

constexpr int64_t kMostChunksFetched = 4;  // through one Upcoming

// Memory that a later stage needs. A loop that is busy with arithmetic fetches it along the way.
struct Upcoming {
  uintptr_t address;
  const int64_t* lines;  // the offset of each cache line from `address`, in the order of use
  int64_t width;         // of an element, in bytes

  // Fetches for kCount vectors from element i.
  template <int kCount = kVectors, int kLocality = kToL1>
  INLINE void Fetch(int64_t i) const {
    const int64_t* line = lines + static_cast<uint64_t>(i * width) / kCacheLine;
#pragma GCC unroll 4
    for (int byte = 0; byte < kCount * kBytes; byte += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<void*>(address + *line++), 0, kLocality);
    }
  }
};

// The part of one row of one image that a tile needs.
struct RowIndex {
  int64_t image, row;
  Range columns;
};

// The images of x or of y, of which a tile spans at most `tile_columns`.
struct ImageShape {
  int64_t rows, columns, tile_columns;
};

struct Element {
  Type type;
  int64_t width;  // in bytes
};

template <class F>
Element ElementOfX(const PoolJob& job) {
  return {job.type, job.type == Type::kF16 || job.type == Type::kBF16 ? 2 : int64_t{sizeof(F)}};
}
template <class F>
Element ElementOfPooled() {
  return {sizeof(F) == 4 ? Type::kF32 : Type::kF64, sizeof(F)};
}
inline Element ElementOfWinners(const PoolJob& job) { return {job.type, job.wide_winners ? 4 : 1}; }

class Images {
 public:
  // `data` may be null.
  Images(const PoolJob& job, const void* data, Element element, ImageShape shape, Scratch& scratch)
      : data_(static_cast<char*>(const_cast<void*>(data))),
        element_(element),
        columns_(shape.columns),
        pixels_(shape.rows * shape.columns),
        channels_(job.channels),
        size_(job.groups * job.images * pixels_ * channels_),
        transposed_(job.channels_first && data),
        buffer_size_(transposed_ ? Scratch::Padded(shape.tile_columns * channels_) : 0),
        buffer_(scratch.Take<char>(buffer_size_ * element.width)),
        streams_(transposed_ ? channels_ : 1),
        line_count_(streams_ + MostLinesFetched(job, element)),
        lines_(scratch.Take<int64_t>(line_count_)) {}

  explicit operator bool() const { return data_; }

  // Must be called before Ahead.
  void ListLines() const {
    for (int64_t i = 0, stream = 0, along = 0; i < line_count_; ++i) {
      lines_[i] = stream * pixels_ * element_.width + along;
      if (++stream < streams_) continue;
      stream = 0;
      along += kCacheLine;
    }
  }

  // Where to write these pixels. Commit then completes the writing.
  PixelRow Open(const RowIndex& index) const {
    if (transposed_ || !data_) return {buffer_, buffer_size_, element_.width, element_.type};
    const int64_t at = FirstPixel(index) * channels_;
    return {data_ + at * element_.width, size_ - at, element_.width, element_.type};
  }

  void Commit(const RowIndex& index) const {
    if (transposed_) TransposeRow</*kToRow=*/false>(index);
  }

  PixelRow Read(const RowIndex& index) const {
    if (transposed_) TransposeRow</*kToRow=*/true>(index);
    return Open(index);
  }

  // What to fetch while working at element `at` of a row: the elements `distance` further on. With
  // the channels first a whole row is needed at once, so it is the same place in the next row.
  Upcoming Ahead(const RowIndex& index, int64_t at, int64_t distance) const {
    const uintptr_t start = reinterpret_cast<uintptr_t>(data_);
    const int64_t width = element_.width;
    if (!transposed_) {
      return {start + (FirstPixel(index) * channels_ + at + distance) * width, lines_, width};
    }
    // Each channel is a stream of its own, too many for the processor to follow. They take turns.
    const int64_t pixel = FirstPixel(index) + columns_ + kCacheLine / width;
    const int64_t line = (pixel % pixels_ * channels_ + at) * width / kCacheLine;
    const uintptr_t image = start + pixel / pixels_ * pixels_ * channels_ * width;
    return {image + line / channels_ * kCacheLine, lines_ + line % channels_, width};
  }

 private:
  static int64_t MostLinesFetched(const PoolJob& job, Element element) {
    const int64_t chunk = Scratch::Padded(ChunkPixels(job) * job.channels);
    return kMostChunksFetched * chunk * element.width / kCacheLine + kVectors * kBytes / kCacheLine;
  }

  int64_t FirstPixel(const RowIndex& index) const {
    return index.image * pixels_ + index.row * columns_ + index.columns.begin;
  }

  template <bool kToRow>
  void TransposeRow(const RowIndex& index) const {
    const int64_t at = FirstPixel(index) + index.image * (channels_ - 1) * pixels_;
    const auto transpose_as = [&](auto word) {
      using T = decltype(word);
      Transpose<kToRow>(reinterpret_cast<T*>(data_) + at, pixels_, reinterpret_cast<T*>(buffer_),
                        index.columns.Size(), channels_);
    };
    if (element_.width == 1) return transpose_as(uint8_t{});
    if (element_.width == 2) return transpose_as(uint16_t{});
    if (element_.width == 4) return transpose_as(uint32_t{});
    transpose_as(uint64_t{});
  }

  char* const data_;
  const Element element_;
  const int64_t columns_, pixels_, channels_;  // of an image
  const int64_t size_;                         // elements in all the images
  const bool transposed_;
  const int64_t buffer_size_;
  char* const buffer_;
  const int64_t streams_;  // parts of an image that are read side by side
  const int64_t line_count_;
  int64_t* const lines_;
};

}  // namespace
