// Bias, ReLU, LRN and max-pool in one pass over x.
//
// Each input row goes through the steps before the pool into a ring of rows that stays in the
// cache. Each output row is pooled from the ring, and goes through LRN then if the pool is first.
#include "pool/maxima.h"
#include "pool/stages.h"

namespace {

// Whether to pool each row along its length on its way into the ring, and later only down the ring.
// That compares fewer taps when tall windows overlap, but stores and loads more.
bool PoolsOneAxisAtATime(const PoolJob& job) {
  const int64_t rows = MostInputs(job.rows, 1);
  const int64_t columns = MostInputs(job.columns, 1);
  const int64_t taps_by_axes = Min(job.rows.stride, rows) * columns + rows;
  return job.rows.outputs > 1 && rows * columns > 2 * taps_by_axes;
}

template <class F>
class PoolForward {
 public:
  static lrnjax::Plan<PoolJob> MakePlan(const PoolJob& job) {
    Scratch scratch(nullptr);
    const PoolForward pass(job, 0, scratch);
    return {job.groups * pass.tiling_.TasksPerGroup(), scratch.Bytes(), RunTask};
  }

 private:
  static void RunTask(const PoolJob& job, int64_t task, void* memory, double*) {
    Scratch scratch(memory);
    const PoolForward pass(job, task, scratch);
    pass.stages_.FillTables();
    pass.x_.ListLines();
    pass.y_.ListLines();
    pass.tiling_.ForTiles(task, [&](const Tile& tile) { pass.RunTile(tile); });
  }

  PoolForward(const PoolJob& job, int64_t task, Scratch& scratch)
      : job_(job),
        by_axes_(PoolsOneAxisAtATime(job)),
        tiling_(job, job.rows.outputs, job.columns.outputs),
        x_shape_{job.rows.inputs, job.columns.inputs,
                 MostInputs(job.columns, tiling_.MostColumns())},
        y_shape_{job.rows.outputs, job.columns.outputs, tiling_.MostColumns()},
        x_(job, job.x, ElementOfX<F>(job), x_shape_, scratch),
        y_(job, job.out, ElementOfX<F>(job), y_shape_, scratch),
        pooled_(job, job.pooled, ElementOfPooled<F>(), y_shape_, scratch),
        winners_(job, job.winners, ElementOfWinners(job), y_shape_, scratch),
        stages_(job, tiling_.GroupOf(task), scratch),
        ring_rows_(MostInputs(job.rows, 1)),
        input_row_size_(Scratch::Padded(x_shape_.tile_columns * job.channels)),
        output_row_size_(Scratch::Padded(y_shape_.tile_columns * job.channels)),
        ring_pitch_(by_axes_ ? 2 * output_row_size_ : input_row_size_),
        ring_(scratch.Take<F>(ring_rows_ * ring_pitch_)),
        unpooled_row_(scratch.Take<F>(by_axes_ ? input_row_size_ : 0)),
        band_rows_(scratch.Take<const F*>(ring_rows_)),
        maxima_(job, by_axes_ ? 1 : ring_rows_, scratch),
        chunk_winners_(scratch.Take<Int<F>>(stages_.size)) {}

  void RunTile(const Tile& tile) const {
    const Range columns = InputsOf(job_.columns, tile.columns);
    int64_t unread = 0;  // the first input row that has not been in the ring
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const Range rows = InputsOf(job_.rows, {row, row + 1});
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        F* const slot = ring_ + i % ring_rows_ * ring_pitch_;
        band_rows_[i - rows.begin] = slot;
        if (i < unread) continue;
        ReadRow({tile.image, i, columns}, by_axes_ ? unpooled_row_ : slot);
        if (by_axes_) PoolAlongRow(columns.begin, tile.columns, slot);
      }
      unread = rows.end;
      const int64_t first_tap = (rows.begin - Start(job_.rows, row)) * job_.columns.size;
      const Band<F> band{band_rows_, rows.Size(), columns.begin, first_tap};
      WriteRow({tile.image, row, tile.columns}, band, {tile.image, rows.end - 1, columns});
    }
  }

  void ReadRow(const RowIndex& index, F* to) const {
    const PixelRow x = x_.Read(index);
    ForChunks(job_, index.columns, [&](Range, int64_t at, int64_t n) ALWAYS_INLINE {
      stages_.Activate(x, at, n, job_.pool_first ? to + at : stages_.u());
      if (!job_.pool_first) stages_.Normalize(n, to + at, x_.Ahead(index, at, n));
    });
  }

  // Fills a slot of the ring with the maxima of `unpooled_row_`, and after those their winners.
  void PoolAlongRow(int64_t first_column, Range outputs, F* slot) const {
    const Band<F> band{&unpooled_row_, 1, first_column, 0};
    maxima_.Pool(outputs, band, {slot, reinterpret_cast<Int<F>*>(slot + output_row_size_)}, {});
  }

  void WriteRow(const RowIndex& index, const Band<F>& band, const RowIndex& last_read) const {
    const PixelRow y = y_.Open(index);
    const PixelRow pooled = pooled_.Open(index);
    const PixelRow winners = winners_.Open(index);
    const Maxima<F> to{stages_.u(), winners_ ? chunk_winners_ : nullptr};
    ForChunks(job_, index.columns, [&](Range chunk, int64_t at, int64_t n) ALWAYS_INLINE {
      by_axes_ ? maxima_.PoolDown(band, output_row_size_, at, n, to)
               : maxima_.Pool(chunk, band, to, NextInputs(last_read, at));
      if (winners_) winners.PutWinners(at, n, chunk_winners_);
      if (pooled_) pooled.Put(at, n, stages_.u());
      if (job_.pool_first) stages_.Normalize(n, stages_.d(), y_.Ahead(index, at, 0));
      y.Put(at, n, job_.pool_first ? stages_.d() : stages_.u());
    });
    y_.Commit(index);
    pooled_.Commit(index);
    winners_.Commit(index);
  }

  // With the pool first, no other loop has the time to fetch the next rows of x. So pooling fetches
  // as many inputs as it uses up.
  Fetches NextInputs(const RowIndex& last_read, int64_t at) const {
    if (!job_.pool_first) return {};
    const int64_t per_output = Min(kMostChunksFetched, job_.rows.stride * job_.columns.stride);
    return {x_.Ahead(last_read, at * per_output, job_.columns.inputs * job_.channels), per_output};
  }

  const PoolJob& job_;
  const bool by_axes_;
  const PoolTiling tiling_;
  const ImageShape x_shape_, y_shape_;
  const Images x_, y_, pooled_, winners_;
  const Stages<F> stages_;
  const int64_t ring_rows_;
  const int64_t input_row_size_, output_row_size_;  // of a tile, padded
  const int64_t ring_pitch_;
  F* const ring_;
  F* const unpooled_row_;
  const F** const band_rows_;
  const WindowMaxima<F> maxima_;
  Int<F>* const chunk_winners_;
};

}  // namespace

namespace lrnjax::ISA {

Plan<PoolJob> PlanPoolForward(const PoolJob& job) {
  if (job.type == Type::kF64) return PoolForward<double>::MakePlan(job);
  return PoolForward<float>::MakePlan(job);
}

}  // namespace lrnjax::ISA
