#include "lrn/ffi.h"

#include <algorithm>

#include "entry.h"
#include "lrn/lrn.h"

namespace lrnjax {
namespace {

// One window, whose axis must tile `span` elements. `weights` counts those of one group.
Axis CheckAxis(const int64_t* values, int64_t span, int64_t weights) {
  const int64_t stride = values[0];
  const int64_t length = values[1];
  const int64_t before = values[2];
  const int64_t after = values[3];
  CheckDivides("length", length, CheckDivides("stride", stride, span));
  CheckRange("before", before, 0, weights ? weights - 1 : INT64_MAX);
  CheckRange("after", after, 0, weights ? weights - 1 - before : INT64_MAX);
  if (weights) return {stride, stride * length, before, after};
  // Without weights, a reach beyond the axis adds nothing.
  return {stride, stride * length, std::min(before, length - 1), std::min(after, length - 1)};
}

LrnJob MakeJob(const Runner& runner, Input x, Input constants, Input weights, Input scale,
               Ints axes) {
  LrnJob job{};
  job.type = CheckType(x);
  job.groups = CheckGroups("constants", constants, StatisticType(x), kConstants);
  job.elements = CheckDivides("the number of groups", job.groups, Size(x));
  CheckOptionalArray("scale", scale, StatisticType(x), Size(x));

  if (axes.size() != 4 && axes.size() != 8) {
    Refuse("axes must have 4 or 8 values, got " + std::to_string(axes.size()));
  }
  job.axis_count = axes.size() / 4;
  job.taps = 1;
  int64_t span = job.elements;
  for (int i = 0; i < job.axis_count; ++i) {
    const Axis axis = CheckAxis(axes.begin() + 4 * i, span, Size(weights) / job.groups / job.taps);
    job.axes[i] = axis;
    job.taps *= axis.before + 1 + axis.after;
    span = axis.stride;
  }
  CheckOptionalArray("weights", weights, StatisticType(x), job.groups * job.taps);

  job.constants = Data(constants);
  job.weights = Data(weights);
  job.x = Data(x);
  job.scale = Data(scale);
  job.threads = runner.Threads(x);
  return job;
}

void MergeEqualGroups(LrnJob& job, Input constants, Input weights) {
  if (GroupsAreEqual(constants, job.groups) && GroupsAreEqual(weights, job.groups)) {
    job.elements *= job.groups;
    job.groups = 1;
  }
}

const Entry forward("lrn_forward", LrnForward, "axes");
const Entry backward("lrn_backward", LrnBackward, "axes", "constant_grads");

}  // namespace

void LrnForward(Runner runner, Input x, Input constants, Input weights, Output y, Output scale,
                Ints axes) {
  LrnJob job = MakeJob(runner, x, constants, weights, *scale, axes);
  CheckLikeX("y", *y, x);
  job.out = Data(*y);
  MergeEqualGroups(job, constants, weights);
  runner.Run(LRNJAX_KERNEL(PlanLrn), job);
}

void LrnBackward(Runner runner, Input x, Input constants, Input weights, Input g, Input scale,
                 Output dx, Output grads, Ints axes, bool constant_grads) {
  LrnJob job = MakeJob(runner, x, constants, weights, scale, axes);
  CheckLikeX("g", g, x);
  CheckLikeX("dx", *dx, x);
  job.g = Data(g);
  job.out = Data(*dx);
  job.constant_grads = constant_grads;
  job.weight_grads = job.weights && Size(*grads) > Size(constants);
  CheckOptionalArray("grads", *grads, StatisticType(x),
                     Size(constants) + (job.weight_grads ? Size(weights) : 0));
  if (Size(*grads) == 0) MergeEqualGroups(job, constants, weights);
  runner.Run(LRNJAX_KERNEL(PlanLrn), job, grads);
}

}  // namespace lrnjax
