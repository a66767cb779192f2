// The block's gradient in one pass over dx.
//
// The output rows' cotangents and winners go into a ring that stays in the cache. Each input then
// gathers from the windows that hold it, so no two threads write one element. LRN's scale is
// computed again: for each input, or on the way into the ring if the pool is first.
#include "pool/stages.h"

namespace {

template <class F>
class Backward {
  using V = Vector<F>;
  using I = Vector<Int<F>>;
  static constexpr int kLanes = Pack<F>::kLanes;
  static constexpr int kChunksPerFlush = 64;  // added in F, before the sums go on in double

 public:
  static lrnjax::Plan<PoolJob> MakePlan(const PoolJob& job) {
    Scratch scratch(nullptr);
    const Backward pass(job, scratch, nullptr);
    const int64_t sums = job.bias_gradient ? job.channels : 0;
    return {job.groups * pass.tiling_.TasksPerGroup(), scratch.Bytes(), Run, sums};
  }

 private:
  // A row of the ring that holds the current input row, and its first tap there.
  struct Source {
    int64_t offset, first_tap;
  };

  static void Run(const PoolJob& job, int64_t task, void* memory, double* dbias) {
    Scratch scratch(memory);
    Backward pass(job, scratch, dbias);
    pass.stages_.SetGroup(task / pass.tiling_.TasksPerGroup());
    std::memset(pass.sums_, 0, pass.stages_.size * sizeof(F));
    pass.tiling_.ForTiles(task, [&](const Tile& tile) { pass.RunTile(tile); });
    if (job.bias_gradient) pass.FlushSums();
  }

  Backward(const PoolJob& job, Scratch& scratch, double* dbias)
      : job_(job),
        tiling_(job, job.rows.inputs, job.columns.inputs),
        make_{job, tiling_.MostColumns(), MostOutputs(job.columns, tiling_.MostColumns()), scratch},
        x_(make_.Input(job.pool_first ? nullptr : job.x)),
        dx_(make_.Input(job.out)),
        g_(make_.Output(job.g)),
        pooled_(make_.Pooled()),
        winners_(make_.Winners()),
        stages_(job, scratch),
        depth_(MostOutputs(job.rows, 1)),
        pitch_(Scratch::Padded(make_.output_columns * job.channels)),
        cotangents_(scratch.Take<F>(depth_ * pitch_)),
        taps_(scratch.Take<Int<F>>(depth_ * pitch_)),
        sources_(scratch.Take<Source>(depth_)),
        result_(scratch.Take<F>(stages_.size)),
        sums_(scratch.Take<F>(stages_.size)),
        dbias_(dbias) {}

  void RunTile(const Tile& tile) {
    const Range columns = OutputsOf(job_.columns, tile.columns);
    int64_t next = 0;  // the first output row that has not been in the ring
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      const Range rows = OutputsOf(job_.rows, {row, row + 1});
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const int64_t offset = i % depth_ * pitch_;
        if (i >= next) ReadRow(tile.image, i, columns, offset);
        sources_[i - rows.begin] = {offset, (row - Start(job_.rows, i)) * job_.columns.size};
      }
      next = rows.end;
      WriteRow(tile, row, rows.Size(), columns.begin);
    }
  }

  void ReadRow(int64_t image, int64_t row, Range columns, int64_t slot) const {
    const auto read = [&](const Images& a) { return a.Read(image, row, columns); };
    const Row g = read(g_), pooled = read(pooled_), winners = read(winners_);
    ForChunks(job_, columns, [&](Range, int64_t at, int64_t n) ALWAYS_INLINE {
      winners.GetWinners(at, n, taps_ + slot + at);
      g.Get(at, n, job_.pool_first ? stages_.d() : cotangents_ + slot + at);
      if (job_.pool_first) {
        pooled.Get(at, n, stages_.u());
        stages_.Backpropagate(n, cotangents_ + slot + at, g.From(at + n), pooled.From(at + n));
      }
    });
  }

  void WriteRow(const Tile& tile, int64_t row, int64_t sources, int64_t ring_begin) {
    const Row x = x_.Read(tile.image, row, tile.columns);
    const Row dx = dx_.Open(tile.image, row, tile.columns);
    ForChunks(job_, tile.columns, [&](Range chunk, int64_t at, int64_t n) ALWAYS_INLINE {
      if (job_.pool_first) {
        Gather(chunk, sources, ring_begin, result_, dx.From(at + 2 * n));
      } else {
        Gather(chunk, sources, ring_begin, stages_.d(), x.From(at + 2 * n));
        stages_.Activate(x, at, n, stages_.u());
        stages_.Backpropagate(n, result_, x.From(at + n), dx.From(at));
      }
      Emit(dx, at, n);
    });
    dx_.Commit(tile.image, row, tile.columns);
  }

  // For a chunk of inputs, sums the cotangents of the windows that each has won.
  NOINLINE void Gather(Range chunk, int64_t rows, int64_t ring_begin, F* to,
                       Upcoming upcoming) const {
    const PoolAxis axis = job_.columns;
    const int64_t channels = job_.channels;
    const Source* sources = sources_;
    const F* cotangents = cotangents_;
    const Int<F>* winners = taps_;
    Range windows = OutputsOf(axis, {chunk.begin, chunk.begin + 1});
    for (int64_t pixel = chunk.begin; pixel < chunk.end; ++pixel, to += channels) {
      windows.end += windows.end < axis.outputs && Start(axis, windows.end) <= pixel;
      windows.begin +=
          windows.begin < windows.end && Start(axis, windows.begin) + axis.size <= pixel;
      ForVectors<kLanes>(channels, [&](auto count, int64_t c) ALWAYS_INLINE {
        constexpr int kCount = decltype(count)::value;
        V sum[kCount] = {};
        upcoming.Fetch<kCount, 2>((pixel - chunk.begin) * channels + c);
        for (int64_t i = 0; i < rows; ++i) {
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
  NOINLINE void Emit(const Row& dx, int64_t at, int64_t n) {
    if (!job_.bias_gradient) return dx.Put(at, n, result_);
    Store(result_ + n, Pack<F>{});
    dx.Put(at, n, result_, [sums = sums_](int64_t i, Pack<F> v) ALWAYS_INLINE {
      Store(sums + i, Load(sums + i) + v);
    });
    if (++chunks_ == kChunksPerFlush) FlushSums();
  }

  void FlushSums() {
    for (int64_t i = 0; i < stages_.size; i += job_.channels) {
      for (int64_t c = 0; c < job_.channels; ++c) dbias_[c] += sums_[i + c];
    }
    std::memset(sums_, 0, stages_.size * sizeof(F));
    chunks_ = 0;
  }

  const PoolJob& job_;
  const PoolTiling tiling_;
  const ImageMaker<F> make_;
  const Images x_, dx_, g_, pooled_, winners_;
  Stages<F> stages_;
  const int64_t depth_, pitch_;  // the ring's rows, and the elements between them
  F* const cotangents_;
  Int<F>* const taps_;
  Source* const sources_;
  F *const result_, *const sums_;  // a chunk of dx, and the sum of the last few
  double* const dbias_;
  int chunks_ = 0;
};

}  // namespace

namespace lrnjax::ISA {

Plan<PoolJob> PlanPoolBackward(const PoolJob& job) {
  return job.type == Type::kF64 ? Backward<double>::MakePlan(job) : Backward<float>::MakePlan(job);
}

}  // namespace lrnjax::ISA
