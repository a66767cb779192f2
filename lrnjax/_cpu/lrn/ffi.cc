// LRN's FFI entries. `axes` holds stride, length, before and after for each window.
#include "entry.h"
#include "lrn/lrn.h"

namespace lrnjax {
namespace {

LrnJob MakeJob(const Runner& runner, Input x, Input constants, Input weights, Ints axes) {
  LrnJob job{};
  job.type = TypeOf(x);
  job.groups = Size(constants) / 3;
  job.elements = Size(x) / job.groups;
  job.axis_count = static_cast<int>(axes.size() / 4);
  for (int i = 0; i < job.axis_count; ++i) {
    const int64_t* axis = axes.begin() + 4 * i;
    job.axes[i] = {axis[0], axis[0] * axis[1], axis[2], axis[3]};
  }
  job.constants = Data(constants), job.weights = Data(weights), job.x = Data(x);
  job.threads = runner.Threads(x);
  return job;
}

// `weights` and `scale` are optional in both passes.
ffi::Error Forward(Runner runner, Input x, Input constants, Input weights, Output y, Output scale,
                   Ints axes) {
  LrnJob job = MakeJob(runner, x, constants, weights, axes);
  job.out = Data(y), job.statistic = Data(scale);
  return runner.Run(LRNJAX_KERNEL(PlanLrn), job);
}

// `grads` is optional. It holds those of a, beta and k, and then of the weights if it is longer.
ffi::Error Backward(Runner runner, Input x, Input constants, Input weights, Input g, Input scale,
                    Output dx, Output grads, Ints axes, bool constant_grads) {
  LrnJob job = MakeJob(runner, x, constants, weights, axes);
  job.g = Data(g), job.statistic = const_cast<void*>(Data(scale)), job.out = Data(dx);
  job.constant_grads = constant_grads, job.weight_grads = Size(*grads) > Size(constants);
  return runner.Run(LRNJAX_KERNEL(PlanLrn), job, grads);
}

const Entry forward("lrn_forward", Forward, "axes");
const Entry backward("lrn_backward", Backward, "axes", "constant_grads");

}  // namespace
}  // namespace lrnjax
