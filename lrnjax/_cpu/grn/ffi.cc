// Global response normalization's FFI entries. x is (images, positions, channels) if
// `channels_last`, and else (images, channels, positions). `mask` is optional.
#include "entry.h"
#include "grn/grn.h"

namespace lrnjax {
namespace {

GrnJob MakeJob(Input x, Input mask, Input gamma, int64_t channels, int64_t positions,
               bool channels_last, double epsilon) {
  GrnJob job{};
  job.type = TypeOf(x), job.x = Data(x), job.mask = Data(mask), job.gamma = Data(gamma);
  job.images = Size(x) / channels / positions, job.channels = channels, job.positions = positions;
  job.channels_last = channels_last, job.groups = Size(gamma) / channels, job.epsilon = epsilon;
  return job;
}

// Threads take whole images if those divide about evenly. Otherwise they share each image, and
// all of its sums must be there before any is written.
ffi::Error RunPasses(Runner runner, Input x, GrnJob job) {
  job.threads = runner.Threads(x);
  const bool whole_images = job.images % job.threads == 0 || job.images >= 4 * job.threads;
  if (!whole_images) {
    job.sum = true;
    if (ffi::Error error = runner.Run(LRNJAX_KERNEL(PlanGrn), job); error.failure()) return error;
  }
  job.sum = whole_images, job.write = true;
  return runner.Run(LRNJAX_KERNEL(PlanGrn), job);
}

ffi::Error Forward(Runner runner, Input x, Input mask, Input gamma, Input beta, Output y,
                   Output norms, int64_t channels, int64_t positions, bool channels_last,
                   double epsilon) {
  GrnJob job = MakeJob(x, mask, gamma, channels, positions, channels_last, epsilon);
  job.beta = Data(beta), job.out = Data(y), job.norms = Data(norms);
  return RunPasses(runner, x, job);
}

ffi::Error Backward(Runner runner, Input x, Input mask, Input gamma, Input norms, Input g,
                    Output dx, Output sum_gx, Output sum_g, int64_t channels, int64_t positions,
                    bool channels_last, double epsilon) {
  GrnJob job = MakeJob(x, mask, gamma, channels, positions, channels_last, epsilon);
  job.g = Data(g), job.norms = const_cast<void*>(Data(norms));
  job.out = Data(dx), job.sum_gx = Data(sum_gx), job.sum_g = Data(sum_g);
  return RunPasses(runner, x, job);
}

const Entry forward("grn_forward", Forward, "channels", "positions", "channels_last", "epsilon");
const Entry backward("grn_backward", Backward, "channels", "positions", "channels_last", "epsilon");

}  // namespace
}  // namespace lrnjax
