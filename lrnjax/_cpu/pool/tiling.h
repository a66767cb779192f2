// How the fused LRN-pool's work is cut up. A tile is a rectangle of one image's result, and a task
// is some consecutive tiles. A row of a tile is taken in chunks: a few whole pixels, which fit in
// the L1 cache.
#pragma once

#include "lanes.h"
#include "pool/pool.h"

namespace {

using lrnjax::PoolAxis;
using lrnjax::PoolJob;

constexpr int64_t kChunk = 768;         // elements in a chunk, unless one pixel has more
constexpr int64_t kTileRow = 1 << 15;   // elements of x under a tile's row, for the L2 cache
constexpr int64_t kTilesPerThread = 2;  // at least; neighbours repeat each other's edges

// Part i of `parts` nearly equal parts of `length`.
INLINE Range Part(int64_t i, int64_t parts, int64_t length) {
  return {i * length / parts, (i + 1) * length / parts};
}

// Where an output's window starts, which may be in the padding.
INLINE int64_t Start(const PoolAxis& axis, int64_t output) {
  return output * axis.stride - axis.before;
}

// The inputs under these outputs' windows.
INLINE Range InputsOf(const PoolAxis& axis, Range outputs) {
  return {Max(0, Start(axis, outputs.begin)),
          Min(axis.inputs, Start(axis, outputs.end - 1) + axis.size)};
}

// The outputs whose windows hold any of these inputs. There may be none.
INLINE Range OutputsOf(const PoolAxis& axis, Range inputs) {
  const int64_t first = CeilDiv(Max(0, inputs.begin + axis.before - axis.size + 1), axis.stride);
  return {Min(axis.outputs, first),
          Min(axis.outputs, (inputs.end - 1 + axis.before) / axis.stride + 1)};
}

// The first output whose window holds no input before this one.
INLINE int64_t FirstOutputFrom(const PoolAxis& axis, int64_t input) {
  return input == 0 ? 0 : OutputsOf(axis, {0, input}).end;
}

// At most how many inputs lie under so many consecutive outputs, and the reverse.
INLINE int64_t MostInputs(const PoolAxis& axis, int64_t outputs) {
  return Min(axis.inputs, (outputs - 1) * axis.stride + axis.size);
}
INLINE int64_t MostOutputs(const PoolAxis& axis, int64_t inputs) {
  return Min(axis.outputs, CeilDiv(inputs + axis.size - 1, axis.stride));
}

struct Tile {
  int64_t image;  // counted over all groups
  Range rows, columns;
};

class PoolTiling {
 public:
  // The pass's result has `rows` and `columns`: those of y forward, and of x backward.
  PoolTiling(const PoolJob& job, int64_t rows, int64_t columns)
      : images_(job.images), rows_(rows), columns_(columns) {
    const int64_t wanted = job.threads > 1 ? kTilesPerThread * job.threads : 1;
    const int64_t per_image = CeilDiv(wanted, job.groups * job.images);
    across_ = Max(CeilDiv(job.columns.inputs * job.channels, kTileRow), CeilDiv(per_image, rows));
    across_ = Min(across_, columns);
    down_ = Min(CeilDiv(per_image, across_), rows);
    tasks_ =
        Min(images_ * down_ * across_, CeilDiv(lrnjax::kTasksPerThread * job.threads, job.groups));
  }

  int64_t TasksPerGroup() const { return tasks_; }
  int64_t GroupOf(int64_t task) const { return task / tasks_; }
  int64_t MostColumns() const { return CeilDiv(columns_, across_); }

  template <class Function>
  INLINE void ForTiles(int64_t task, Function f) const {
    const int64_t per_image = down_ * across_;
    const Range tiles = Part(task % tasks_, tasks_, images_ * per_image);
    for (int64_t i = tiles.begin; i < tiles.end; ++i) {
      f(Tile{GroupOf(task) * images_ + i / per_image, Part(i / across_ % down_, down_, rows_),
             Part(i % across_, across_, columns_)});
    }
  }

 private:
  const int64_t images_, rows_, columns_;
  int64_t down_, across_;  // tiles in an image
  int64_t tasks_;
};

INLINE int64_t ChunkPixels(const PoolJob& job) {
  return Max(1, Min(kChunk / job.channels, job.columns.inputs));
}

// Calls f(chunk, at, n) for each chunk of these pixels: the n elements from `at`, counted from the
// pixel `origin`.
template <class Function>
INLINE void ForChunks(const PoolJob& job, Range pixels, int64_t origin, Function f) {
  const int64_t step = ChunkPixels(job);
  for (int64_t i = pixels.begin; i < pixels.end; i += step) {
    const Range chunk{i, Min(i + step, pixels.end)};
    f(chunk, (i - origin) * job.channels, chunk.Size() * job.channels);
  }
}
template <class Function>
INLINE void ForChunks(const PoolJob& job, Range pixels, Function f) {
  ForChunks(job, pixels, pixels.begin, f);
}

// Calls f(count, channel) to cover a pixel with groups of vectors, where `count` is a constant.
// The last vector may reach into the next pixel, which is then written after this one.
template <int kLanes, class Function>
INLINE void ForVectors(int64_t channels, Function f) {
  int64_t c = 0;
  for (; c + 3 * kLanes < channels; c += 4 * kLanes) f(std::integral_constant<int, 4>{}, c);
  if (c + kLanes < channels) {
    f(std::integral_constant<int, 2>{}, c);
    c += 2 * kLanes;
  }
  if (c < channels) f(std::integral_constant<int, 1>{}, c);
}

// Hands out a thread's scratch. With no memory, it only counts the bytes.
class Scratch {
 public:
  explicit Scratch(void* memory) : memory_(reinterpret_cast<uintptr_t>(memory)) {}

  // Rounds up to whole packs, with one to spare, since loops run over their ends.
  static int64_t Padded(int64_t count) { return (CeilDiv(count, kWidestPack) + 1) * kWidestPack; }

  // Room for `count` elements, and for `margin` more on each side.
  template <class T>
  T* Take(int64_t count, int64_t margin = 0) {
    const int64_t aligned_margin = CeilDiv(margin, 16) * 16;
    T* const start = reinterpret_cast<T*>(memory_ + bytes_ + aligned_margin * sizeof(T));
    bytes_ += Padded(count + 2 * aligned_margin) * sizeof(T);
    return start;
  }
  int64_t Bytes() const { return bytes_; }

 private:
  const uintptr_t memory_;
  int64_t bytes_ = 0;
};

}  // namespace
