// L2 normalization's FFI entries. A norm is over `length` elements that lie `stride` apart.
#include "entry.h"
#include "l2/l2.h"

namespace lrnjax {
namespace {

L2Job MakeJob(const Runner& runner, Input x, int64_t stride, int64_t length, double epsilon) {
  L2Job job{};
  job.type = TypeOf(x), job.elements = Size(x), job.x = Data(x);
  job.axis = {stride, stride * length, 0, 0};
  job.epsilon = epsilon;
  job.threads = runner.Threads(x);
  return job;
}

// `norms` is optional.
ffi::Error Forward(Runner runner, Input x, Output y, Output norms, int64_t stride, int64_t length,
                   double epsilon) {
  L2Job job = MakeJob(runner, x, stride, length, epsilon);
  job.out = Data(y), job.norms = Data(norms);
  return runner.Run(LRNJAX_KERNEL(PlanL2), job);
}

ffi::Error Backward(Runner runner, Input x, Input g, Input norms, Output dx, int64_t stride,
                    int64_t length, double epsilon, double slope_at_zero) {
  L2Job job = MakeJob(runner, x, stride, length, epsilon);
  job.g = Data(g), job.norms = const_cast<void*>(Data(norms)), job.out = Data(dx);
  job.slope_at_zero = slope_at_zero;
  return runner.Run(LRNJAX_KERNEL(PlanL2), job);
}

const Entry forward("l2_forward", Forward, "stride", "length", "epsilon");
const Entry backward("l2_backward", Backward, "stride", "length", "epsilon", "slope_at_zero");

}  // namespace
}  // namespace lrnjax
