// Bias, ReLU, LRN and max-pool in one pass over x.
//
// Each input row goes through the steps before the pool into a ring of rows that stays in the
// cache. Each output row is pooled from the ring, and goes through LRN then if the pool is first.
#include "pool/stages.h"

namespace {

template <class F>
class Forward {
  using V = Vector<F>;
  using I = Vector<Int<F>>;
  static constexpr int kLanes = Pack<F>::kLanes;

 public:
  static lrnjax::Plan<PoolJob> MakePlan(const PoolJob& job) {
    Scratch scratch(nullptr);
    const Forward pass(job, scratch);
    return {job.groups * pass.tiling_.TasksPerGroup(), scratch.Bytes(), Run};
  }

 private:
  // The inputs under one row of a tile, and the index of the first tap of its top row.
  struct Band {
    Range rows, columns;
    int64_t first_tap;
  };

  // One place in a window, counted from the window's first place inside the image.
  struct Tap {
    const F* values;  // in the ring
    int64_t fetch;    // the element of x to prefetch for the next output row, or -1
    Int<F> index;
  };

  static void Run(const PoolJob& job, int64_t task, void* memory, double*) {
    Scratch scratch(memory);
    Forward pass(job, scratch);
    pass.stages_.SetGroup(task / pass.tiling_.TasksPerGroup());
    pass.tiling_.ForTiles(task, [&](const Tile& tile) { pass.RunTile(tile); });
  }

  Forward(const PoolJob& job, Scratch& scratch)
      : job_(job),
        tiling_(job, job.rows.outputs, job.columns.outputs),
        make_{job, MostInputs(job.columns, tiling_.MostColumns()), tiling_.MostColumns(), scratch},
        x_(make_.Input(job.x)),
        y_(make_.Output(job.out)),
        pooled_(make_.Pooled()),
        winners_(make_.Winners()),
        stages_(job, scratch),
        depth_(MostInputs(job.rows, 1)),
        pitch_(Scratch::Padded(make_.input_columns * job.channels)),
        ring_(scratch.Take<F>(depth_ * pitch_)),
        window_(scratch.Take<const F*>(depth_)),
        taps_(scratch.Take<Tap>(depth_ * MostInputs(job.columns, 1))),
        chunk_winners_(scratch.Take<Int<F>>(stages_.size)) {}

  void RunTile(const Tile& tile) const {
    const Range columns = InputsOf(job_.columns, tile.columns);
    int64_t next = 0;  // the first input row that has not been in the ring
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const Range rows = InputsOf(job_.rows, {row, row + 1});
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        F* const slot = ring_ + i % depth_ * pitch_;
        if (i >= next) ReadRow(tile.image, i, columns, slot);
        window_[i - rows.begin] = slot;
      }
      next = rows.end;
      WriteRow(tile, row,
               {rows, columns, (rows.begin - Start(job_.rows, row)) * job_.columns.size});
    }
  }

  void ReadRow(int64_t image, int64_t row, Range columns, F* slot) const {
    const Row x = x_.Read(image, row, columns);
    ForChunks(job_, columns, [&](Range, int64_t at, int64_t n) ALWAYS_INLINE {
      stages_.Activate(x, at, n, job_.pool_first ? slot + at : stages_.u());
      if (!job_.pool_first) stages_.Normalize(n, slot + at, x.From(at + n));
    });
  }

  void WriteRow(const Tile& tile, int64_t row, const Band& band) const {
    const auto open = [&](const Images& a) { return a.Open(tile.image, row, tile.columns); };
    const Row y = open(y_), pooled = open(pooled_), winners = open(winners_);
    const Upcoming below = x_.Open(tile.image, band.rows.begin, band.columns)
                               .From(job_.rows.stride * job_.columns.inputs * job_.channels);
    ForChunks(job_, tile.columns, [&](Range chunk, int64_t at, int64_t n) ALWAYS_INLINE {
      winners_ ? Pool<true>(chunk, band, below) : Pool<false>(chunk, band, below);
      if (winners_) winners.PutWinners(at, n, chunk_winners_);
      if (pooled_) pooled.Put(at, n, stages_.u());
      if (job_.pool_first) stages_.Normalize(n, stages_.d(), y.From(at));
      y.Put(at, n, job_.pool_first ? stages_.d() : stages_.u());
    });
    y_.Commit(tile.image, row, tile.columns);
    pooled_.Commit(tile.image, row, tile.columns);
    winners_.Commit(tile.image, row, tile.columns);
  }

  template <bool kWinners>
  void Pool(Range chunk, const Band& band, Upcoming below) const {
    if (!Pool<kWinners, false>(chunk, band, below)) Pool<kWinners, true>(chunk, band, below);
  }

  // Pools a chunk of outputs into u, and their winners into `chunk_winners_`. The padding is
  // skipped. Without kNans it takes half the instructions, and only adds up what it reads: it
  // returns false if that sum says that it may have missed a NaN.
  template <bool kWinners, bool kNans>
  NOINLINE bool Pool(Range chunk, Band band, Upcoming below) const {
    const PoolAxis axis = job_.columns;
    const int64_t channels = job_.channels;
    const Tap *const first = taps_, *end = first;
    F* values = stages_.u();
    Int<F>* winners = chunk_winners_;
    V total{};
    for (int64_t pixel = chunk.begin, width = 0; pixel < chunk.end; ++pixel) {
      const Range columns = InputsOf(axis, {pixel, pixel + 1});
      if (columns.Size() != width) end = ListTaps(band, width = columns.Size());
      const int64_t offset = (columns.begin - band.columns.begin) * channels;
      const Int<F> corner = band.first_tap + columns.begin - Start(axis, pixel);
      ForVectors<kLanes>(channels, [&](auto count, int64_t c) ALWAYS_INLINE {
        constexpr int kCount = decltype(count)::value;
        V best[kCount], sum[kCount];
        I winner[kCount] = {};
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) {
          sum[v] = best[v] = Read<V>(first->values + offset + c + v * kLanes);
        }
        for (const Tap* tap = first + 1; tap < end; ++tap) {
          const F* const from = tap->values + offset + c;
          if (tap->fetch >= 0) below.Fetch<kCount, 2>(tap->fetch + offset + c);
          const I index = tap->index - I{};
#pragma GCC unroll 4
          for (int v = 0; v < kCount; ++v) {
            const V value = Read<V>(from + v * kLanes);
            if constexpr (kNans) {
              const I stays = (value <= best[v]) | (best[v] != best[v]);  // the first NaN wins
              best[v] = stays ? best[v] : value, winner[v] = stays ? winner[v] : index;
            } else {
              winner[v] = value > best[v] ? index : winner[v];
              best[v] = Larger(value, best[v]), sum[v] += value;
            }
          }
        }
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) {
          Write(values + c + v * kLanes, best[v]), total += sum[v];
          if (kWinners) Write(winners + c + v * kLanes, winner[v] + corner);
        }
      });
      values += channels, winners += channels;
    }
    return !Fold<Int<F>, kBytes>(total != total, [](auto l, auto r) { return l | r; });
  }

  // Fills `taps_` for the windows that have so many columns inside the image. Returns its end.
  INLINE const Tap* ListTaps(const Band& band, int64_t columns) const {
    const PoolAxis& axis = job_.columns;
    // With the pool first, nothing else has time to fetch the next output row's inputs.
    const bool fetches = job_.pool_first && !job_.channels_first;
    const int64_t rows = band.rows.Size(), first_fetch = fetches ? rows - job_.rows.stride : rows;
    Tap* tap = taps_;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        const bool is_new = i >= first_fetch && j < axis.stride;
        *tap++ = {window_[i] + j * job_.channels,
                  is_new ? (i * axis.inputs + j) * job_.channels : -1,
                  static_cast<Int<F>>(i * axis.size + j)};
      }
    }
    return tap;
  }

  const PoolJob& job_;
  const PoolTiling tiling_;
  const ImageMaker<F> make_;
  const Images x_, y_, pooled_, winners_;
  Stages<F> stages_;
  const int64_t depth_, pitch_;  // the ring's rows, and the elements between them
  F* const ring_;
  const F** const window_;  // the ring's rows under the current output row
  Tap* const taps_;
  Int<F>* const chunk_winners_;
};

}  // namespace

namespace lrnjax::ISA {

Plan<PoolJob> PlanPoolForward(const PoolJob& job) {
  return job.type == Type::kF64 ? Forward<double>::MakePlan(job) : Forward<float>::MakePlan(job);
}

}  // namespace lrnjax::ISA
