// The block's FFI entries. x ends in one or two pooled axes and the channels, or with
// `channels_first` in the channels and the pooled axes. `windows` holds size, stride and the
// padding in front for each pooled axis. `reach` is LRN's before and after.
#include "entry.h"
#include "pool/pool.h"

namespace lrnjax {
namespace {

PoolJob MakeJob(const Runner& runner, Input x, Input y, Input constants, Input bias, Input winners,
                Ints windows, Ints reach, bool channels_first, bool relu, bool pool_first) {
  const int64_t count = windows.size() / 3, first = x.dimensions().size() - count - !channels_first;
  const auto axis = [&](int64_t i) {
    return PoolAxis{x.dimensions()[first + i], y.dimensions()[first + i], windows[3 * i],
                    windows[3 * i + 1], windows[3 * i + 2]};
  };
  PoolJob job{};
  job.type = TypeOf(x);
  job.rows = count == 2 ? axis(0) : PoolAxis{1, 1, 1, 1, 0};
  job.columns = axis(count - 1);
  job.channels = x.dimensions()[channels_first ? first - 1 : first + count];
  job.groups = Size(constants) / 3;
  job.images = Size(x) / (job.groups * job.rows.inputs * job.columns.inputs * job.channels);
  job.before = reach[0], job.after = reach[1];
  job.channels_first = channels_first, job.relu = relu, job.pool_first = pool_first;
  job.wide_winners = winners.element_type() == ffi::S32;
  job.constants = Data(constants), job.bias = Data(bias), job.x = Data(x);
  job.threads = runner.Threads(x);
  return job;
}

// `bias`, `winners` and `pooled` are optional.
ffi::Error Forward(Runner runner, Input x, Input constants, Input bias, Output y, Output winners,
                   Output pooled, Ints windows, Ints reach, bool channels_first, bool relu,
                   bool pool_first) {
  PoolJob job = MakeJob(runner, x, *y, constants, bias, *winners, windows, reach, channels_first,
                        relu, pool_first);
  job.out = Data(y), job.winners = Data(winners), job.pooled = Data(pooled);
  return runner.Run(LRNJAX_KERNEL(PlanPoolForward), job);
}

// `bias` and `dbias` are optional, and only pool_first has `pooled`.
ffi::Error Backward(Runner runner, Input x, Input constants, Input bias, Input g, Input winners,
                    Input pooled, Output dx, Output dbias, Ints windows, Ints reach,
                    bool channels_first, bool relu, bool pool_first) {
  PoolJob job = MakeJob(runner, x, g, constants, bias, winners, windows, reach, channels_first,
                        relu, pool_first);
  job.g = Data(g), job.out = Data(dx), job.bias_gradient = Data(dbias) != nullptr;
  job.winners = const_cast<void*>(Data(winners)), job.pooled = const_cast<void*>(Data(pooled));
  return runner.Run(LRNJAX_KERNEL(PlanPoolBackward), job, dbias);
}

const Entry forward("pool_forward", Forward, "windows", "reach", "channels_first", "relu",
                    "pool_first");
const Entry backward("pool_backward", Backward, "windows", "reach", "channels_first", "relu",
                     "pool_first");

}  // namespace
}  // namespace lrnjax
