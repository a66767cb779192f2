// The fused LRN-pool's FFI entries. x ends in one or two pooled axes and the channels, or with
// `channels_first` in the channels and the pooled axes. `windows` holds size, stride and the
// padding in front for each pooled axis. `reach` is LRN's before and after.
#include <algorithm>

#include "entry.h"
#include "pool/pool.h"

namespace lrnjax {
namespace {

constexpr int64_t kMostByteTaps = 256;  // that a winner of one byte can tell apart

// The attributes that all the entries have.
struct PoolSettings {
  Ints windows, reach;
  bool channels_first, relu, pool_first;
};

PoolAxis CheckAxis(const int64_t* window, int64_t inputs, int64_t outputs) {
  const int64_t size = window[0];
  const int64_t stride = window[1];
  const int64_t before = window[2];
  CheckRange("a window's size", size, 1, INT32_MAX);
  CheckRange("a window's stride", stride, 1, INT64_MAX);
  CheckRange("a window's padding", before, 0, size - 1);
  CheckRange("a pooled axis's length", outputs, 1, (before + inputs - 1) / stride + 1);
  // A longer stride gives the same single window, and could overflow an index.
  return {inputs, outputs, size, std::min(stride, before + inputs), before};
}

// Sets the job's channels, rows and columns. `y` is the result or its cotangent.
void SetGeometry(PoolJob& job, Input x, Input y, const PoolSettings& settings) {
  const Ints windows = settings.windows;
  if (windows.size() != 3 && windows.size() != 6) {
    Refuse("windows must have 3 or 6 values, got " + std::to_string(windows.size()));
  }
  const int64_t pooled_axes = windows.size() / 3;
  const int64_t rank = x.dimensions().size();
  CheckRange("the rank of x", rank, pooled_axes + 1, INT64_MAX);
  CheckRange("the rank of y or g", y.dimensions().size(), rank, rank);

  const int64_t first = rank - pooled_axes - (settings.channels_first ? 0 : 1);
  for (int64_t i = 0; i < rank; ++i) {
    if (i >= first && i < first + pooled_axes) continue;
    const int64_t length = x.dimensions()[i];
    CheckRange("the length of an axis that is not pooled", y.dimensions()[i], length, length);
  }
  const auto axis = [&](int64_t i) {
    return CheckAxis(windows.begin() + 3 * i, x.dimensions()[first + i], y.dimensions()[first + i]);
  };
  job.channels = x.dimensions()[settings.channels_first ? first - 1 : rank - 1];
  job.rows = pooled_axes == 2 ? axis(0) : PoolAxis{1, 1, 1, 1, 0};
  job.columns = axis(pooled_axes - 1);
  CheckRange("a window's number of taps", job.rows.size * job.columns.size, 1, INT32_MAX);
}

PoolJob MakeJob(const Runner& runner, Input x, Input constants, Input bias, Input y, Input winners,
                Input pooled, const PoolSettings& settings) {
  PoolJob job{};
  job.type = CheckType(x);
  SetGeometry(job, x, y, settings);
  const int64_t images = Size(x) / (job.rows.inputs * job.columns.inputs * job.channels);
  job.groups = CheckGroups("constants", constants, StatisticType(x), kConstants);
  job.images = CheckDivides("the number of groups", job.groups, images);
  CheckOptionalArray("bias", bias, StatisticType(x), job.groups * job.channels);

  CheckRange("the length of reach", settings.reach.size(), 2, 2);
  for (const int64_t reach : settings.reach) CheckRange("reach", reach, 0, INT64_MAX);
  job.before = std::min(settings.reach[0], job.channels - 1);
  job.after = std::min(settings.reach[1], job.channels - 1);

  CheckArray("y or g", y, x.element_type(), Size(y));
  job.wide_winners =
      winners.element_type() == ffi::S32 || job.rows.size * job.columns.size > kMostByteTaps;
  CheckOptionalArray("winners", winners, job.wide_winners ? ffi::S32 : ffi::U8, Size(y));
  CheckOptionalArray("pooled", pooled, StatisticType(x), settings.pool_first ? Size(y) : 0);

  job.channels_first = settings.channels_first;
  job.relu = settings.relu;
  job.pool_first = settings.pool_first;
  job.constants = Data(constants);
  job.bias = Data(bias);
  job.x = Data(x);
  job.winners = Data(winners);
  job.pooled = Data(pooled);
  job.threads = runner.Threads(x);
  return job;
}

void MergeEqualGroups(PoolJob& job, Input constants, Input bias) {
  if (GroupsAreEqual(constants, job.groups) && GroupsAreEqual(bias, job.groups)) {
    job.images *= job.groups;
    job.groups = 1;
  }
}

// `bias`, `winners` and `pooled` are optional.
void Forward(Runner runner, Input x, Input constants, Input bias, Output y, Output winners,
             Output pooled, Ints windows, Ints reach, bool channels_first, bool relu,
             bool pool_first) {
  const PoolSettings settings{windows, reach, channels_first, relu, pool_first};
  PoolJob job = MakeJob(runner, x, constants, bias, *y, *winners, *pooled, settings);
  job.out = Data(*y);
  MergeEqualGroups(job, constants, bias);
  runner.Run(LRNJAX_KERNEL(PlanPoolForward), job);
}

// `bias` is optional, and only pool_first has `pooled`. For each group, `grads` holds those of a,
// beta and k if kConstantGrads, and then those of the bias if it is longer.
template <bool kConstantGrads>
void Backward(Runner runner, Input x, Input constants, Input bias, Input g, Input winners,
              Input pooled, Output dx, Output grads, Ints windows, Ints reach, bool channels_first,
              bool relu, bool pool_first) {
  const PoolSettings settings{windows, reach, channels_first, relu, pool_first};
  PoolJob job = MakeJob(runner, x, constants, bias, g, winners, pooled, settings);
  if (!job.winners) Refuse("winners must not be empty");
  if (pool_first && !job.pooled) Refuse("pooled must not be empty with pool_first");
  CheckLikeX("dx", *dx, x);
  job.g = Data(g);
  job.out = Data(*dx);

  const int64_t of_constants = kConstantGrads ? Size(constants) : 0;
  job.constant_grads = kConstantGrads;
  job.bias_grads = Size(*grads) > of_constants;
  const int64_t of_bias = job.bias_grads ? job.groups * job.channels : 0;
  CheckOptionalArray("grads", *grads, StatisticType(x), of_constants + of_bias);
  if (Size(*grads) == 0) MergeEqualGroups(job, constants, bias);
  runner.Run(LRNJAX_KERNEL(PlanPoolBackward), job, grads);
}

template <class Function>
Entry PoolEntry(std::string_view name, Function function) {
  return Entry(name, function, "windows", "reach", "channels_first", "relu", "pool_first");
}

const Entry forward = PoolEntry("pool_forward", Forward);
const Entry backward = PoolEntry("pool_backward", Backward<false>);
const Entry backward_with_constants = PoolEntry("pool_backward_with_constants", Backward<true>);

}  // namespace
}  // namespace lrnjax
