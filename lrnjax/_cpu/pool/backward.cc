// The fused LRN-pool's gradient in one pass over dx.
//
// The output rows' cotangents and winners go into a ring that stays in the cache. Each input then
// gathers from the windows that hold it, so no two threads write one element. LRN's scale is
// computed again: for each input, or on the way into the ring if the pool is first.
#include "pool/stages.h"

namespace {

template <class F>
class PoolBackward {
  using V = Vector<F>;
  using I = Vector<Int<F>>;
  static constexpr int kLanes = Pack<F>::kLanes;
  static constexpr int kChunksPerFlush = 64;  // added in F, before the sums go on in double

 public:
  static lrnjax::Plan<PoolJob> MakePlan(const PoolJob& job) {
    Scratch scratch(nullptr);
    const PoolBackward pass(job, 0, scratch);
    const int64_t sums = ConstantSums(job) + (job.bias_grads ? job.channels : 0);
    return {job.groups * pass.tiling_.TasksPerGroup(), scratch.Bytes(), RunTask, sums};
  }

 private:
  // A row of the ring whose windows hold the current input row, and that row's first tap in them.
  struct Source {
    int64_t offset, first_tap;
  };

  static int64_t ConstantSums(const PoolJob& job) {
    return job.constant_grads ? lrnjax::kConstants : 0;
  }

  static void RunTask(const PoolJob& job, int64_t task, void* memory, double* sums) {
    Scratch scratch(memory);
    PoolBackward pass(job, task, scratch);
    pass.constant_grads_ = job.constant_grads ? sums : nullptr;
    pass.bias_grads_ = sums + ConstantSums(job);
    pass.stages_.FillTables();
    pass.x_.ListLines();
    pass.dx_.ListLines();
    pass.g_.ListLines();
    pass.pooled_.ListLines();
    std::memset(pass.bias_sums_, 0, pass.stages_.size * sizeof(F));
    pass.tiling_.ForTiles(task, [&](const Tile& tile) { pass.RunTile(tile); });
    if (job.bias_grads) pass.FlushBiasSums();
  }

  PoolBackward(const PoolJob& job, int64_t task, Scratch& scratch)
      : job_(job),
        tiling_(job, job.rows.inputs, job.columns.inputs),
        x_shape_{job.rows.inputs, job.columns.inputs, tiling_.MostColumns()},
        y_shape_{job.rows.outputs, job.columns.outputs,
                 MostOutputs(job.columns, tiling_.MostColumns())},
        x_(job, job.pool_first ? nullptr : job.x, ElementOfX<F>(job), x_shape_, scratch),
        dx_(job, job.out, ElementOfX<F>(job), x_shape_, scratch),
        g_(job, job.g, ElementOfX<F>(job), y_shape_, scratch),
        pooled_(job, job.pooled, ElementOfPooled<F>(), y_shape_, scratch),
        winners_(job, job.winners, ElementOfWinners(job), y_shape_, scratch),
        stages_(job, tiling_.GroupOf(task), scratch),
        ring_rows_(MostOutputs(job.rows, 1)),
        ring_pitch_(Scratch::Padded(y_shape_.tile_columns * job.channels)),
        ring_cotangents_(scratch.Take<F>(ring_rows_ * ring_pitch_)),
        ring_winners_(scratch.Take<Int<F>>(ring_rows_ * ring_pitch_)),
        sources_(scratch.Take<Source>(ring_rows_)),
        dx_chunk_(scratch.Take<F>(stages_.size)),
        bias_sums_(scratch.Take<F>(stages_.size)) {}

  void RunTile(const Tile& tile) {
    const Range columns = OutputsOf(job_.columns, tile.columns);
    int64_t unread = 0;  // the first output row that has not been in the ring
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const Range rows = OutputsOf(job_.rows, {row, row + 1});
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const int64_t offset = i % ring_rows_ * ring_pitch_;
        if (i >= unread) ReadRow({tile.image, i, columns}, FirstOwnColumn(tile, i), offset);
        sources_[i - rows.begin] = {offset, (row - Start(job_.rows, i)) * job_.columns.size};
      }
      unread = rows.end;
      WriteRow({tile.image, row, tile.columns}, rows.Size(), columns.begin);
    }
  }

  // Neighbouring tiles read some of the same outputs, and the constants' gradients must count each
  // once. An output belongs to the tile that holds the first input of its window.
  int64_t FirstOwnColumn(const Tile& tile, int64_t output_row) const {
    if (output_row < FirstOutputFrom(job_.rows, tile.rows.begin)) return job_.columns.outputs;
    return FirstOutputFrom(job_.columns, tile.columns.begin);
  }

  void ReadRow(const RowIndex& index, int64_t first_own_column, int64_t offset) const {
    const PixelRow g = g_.Read(index);
    const PixelRow pooled = pooled_.Read(index);
    const PixelRow winners = winners_.Read(index);
    const auto read = [&](Range columns, double* constant_grads) {
      ForChunks(job_, columns, index.columns.begin, [&](Range, int64_t at, int64_t n) {
        F* const cotangents = ring_cotangents_ + offset + at;
        winners.GetWinners(at, n, ring_winners_ + offset + at);
        if (!job_.pool_first) return g.Get(at, n, cotangents);
        g.Get(at, n, stages_.d());
        pooled.Get(at, n, stages_.u());
        stages_.Backpropagate(n, cotangents, constant_grads, g_.Ahead(index, at, n),
                              pooled_.Ahead(index, at, n));
      });
    };
    const int64_t split = Min(first_own_column, index.columns.end);
    read({index.columns.begin, split}, nullptr);
    read({split, index.columns.end}, constant_grads_);
  }

  // `ring_begin` is the first output column in the ring.
  void WriteRow(const RowIndex& index, int64_t sources, int64_t ring_begin) {
    const PixelRow x = x_.Read(index);
    const PixelRow dx = dx_.Open(index);
    ForChunks(job_, index.columns, [&](Range chunk, int64_t at, int64_t n) ALWAYS_INLINE {
      if (job_.pool_first) {
        Gather(chunk, sources, ring_begin, dx_chunk_, dx_.Ahead(index, at, 2 * n));
      } else {
        Gather(chunk, sources, ring_begin, stages_.d(), x_.Ahead(index, at, 2 * n));
        stages_.Activate(x, at, n, stages_.u());
        stages_.Backpropagate(n, dx_chunk_, constant_grads_, x_.Ahead(index, at, n),
                              dx_.Ahead(index, at, 0));
      }
      WriteChunk(dx, at, n);
    });
    dx_.Commit(index);
  }

  // For a chunk of inputs, sums the cotangents of the windows that each has won.
  NOINLINE void Gather(Range chunk, int64_t source_count, int64_t ring_begin, F* to,
                       Upcoming upcoming) const {
    const PoolAxis axis = job_.columns;
    const int64_t channels = job_.channels;
    const Source* sources = sources_;
    const F* cotangents = ring_cotangents_;
    const Int<F>* winners = ring_winners_;
    Range windows = OutputsOf(axis, {chunk.begin, chunk.begin + 1});
    for (int64_t pixel = chunk.begin; pixel < chunk.end; ++pixel, to += channels) {
      // From one pixel to the next, at most one window starts and one ends.
      if (windows.end < axis.outputs && Start(axis, windows.end) <= pixel) ++windows.end;
      if (windows.Size() > 0 && Start(axis, windows.begin) + axis.size <= pixel) ++windows.begin;
      ForVectors<kLanes>(channels, [&](auto count, int64_t c) ALWAYS_INLINE {
        constexpr int kCount = decltype(count)::value;
        V sum[kCount] = {};
        upcoming.Fetch<kCount, kToL2>((pixel - chunk.begin) * channels + c);
        for (int64_t i = 0; i < source_count; ++i) {
          for (int64_t j = windows.begin; j < windows.end; ++j) {
            const int64_t from = sources[i].offset + (j - ring_begin) * channels + c;
            const I tap = static_cast<Int<F>>(sources[i].first_tap + pixel - Start(axis, j)) - I{};
#pragma GCC unroll 4
            for (int v = 0; v < kCount; ++v) {
              const V cotangent = Read<V>(cotangents + from + v * kLanes);
              sum[v] += Read<I>(winners + from + v * kLanes) == tap ? cotangent : V{};
            }
          }
        }
#pragma GCC unroll 4
        for (int v = 0; v < kCount; ++v) Write(to + c + v * kLanes, sum[v]);
      });
    }
  }

  // Writes a chunk of dx, and adds it to the bias's gradient.
  NOINLINE void WriteChunk(const PixelRow& dx, int64_t at, int64_t n) {
    if (!job_.bias_grads) return dx.Put(at, n, dx_chunk_);
    Store(dx_chunk_ + n, Pack<F>{});  // so that the last pack adds nothing from beyond the chunk
    dx.Put(at, n, dx_chunk_, [sums = bias_sums_](int64_t i, Pack<F> v) ALWAYS_INLINE {
      Store(sums + i, Load(sums + i) + v);
    });
    if (++unflushed_chunks_ == kChunksPerFlush) FlushBiasSums();
  }

  void FlushBiasSums() {
    for (int64_t i = 0; i < stages_.size; i += job_.channels) {
      for (int64_t c = 0; c < job_.channels; ++c) bias_grads_[c] += bias_sums_[i + c];
    }
    std::memset(bias_sums_, 0, stages_.size * sizeof(F));
    unflushed_chunks_ = 0;
  }

  const PoolJob& job_;
  const PoolTiling tiling_;
  const ImageShape x_shape_, y_shape_;
  const Images x_, dx_, g_, pooled_, winners_;
  const Stages<F> stages_;
  const int64_t ring_rows_, ring_pitch_;
  F* const ring_cotangents_;
  Int<F>* const ring_winners_;
  Source* const sources_;
  F* const dx_chunk_;
  F* const bias_sums_;  // the sum of the last few chunks of dx
  int unflushed_chunks_ = 0;
  double* constant_grads_ = nullptr;  // null if they are not wanted
  double* bias_grads_ = nullptr;
};

}  // namespace

namespace lrnjax::ISA {

Plan<PoolJob> PlanPoolBackward(const PoolJob& job) {
  if (job.type == Type::kF64) return PoolBackward<double>::MakePlan(job);
  return PoolBackward<float>::MakePlan(job);
}

}  // namespace lrnjax::ISA
