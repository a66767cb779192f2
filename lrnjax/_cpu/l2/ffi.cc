#include "l2/ffi.h"

#include "entry.h"
#include "l2/l2.h"

namespace lrnjax {
namespace {

L2Job MakeJob(const Runner& runner, Input x, Input norms, int64_t stride, int64_t length,
              double epsilon) {
  CheckDivides("length", length, CheckDivides("stride", stride, Size(x)));
  L2Job job{};
  job.type = CheckType(x);
  job.elements = Size(x);
  job.axis = {stride, stride * length, 0, 0};
  job.epsilon = epsilon;
  job.x = Data(x);
  job.norms = Data(norms);
  job.threads = runner.Threads(x);
  return job;
}

const Entry forward("l2_forward", L2Forward, "stride", "length", "epsilon");
const Entry backward("l2_backward", L2Backward, "stride", "length", "epsilon", "slope_at_zero");

}  // namespace

void L2Forward(Runner runner, Input x, Output y, Output norms, int64_t stride, int64_t length,
               double epsilon) {
  L2Job job = MakeJob(runner, x, *norms, stride, length, epsilon);
  CheckLikeX("y", *y, x);
  CheckOptionalArray("norms", *norms, StatisticType(x), Size(x) / length);
  job.out = Data(*y);
  runner.Run(LRNJAX_KERNEL(PlanL2), job);
}

void L2Backward(Runner runner, Input x, Input g, Input norms, Output dx, int64_t stride,
                int64_t length, double epsilon, double slope_at_zero) {
  L2Job job = MakeJob(runner, x, norms, stride, length, epsilon);
  CheckLikeX("g", g, x);
  CheckLikeX("dx", *dx, x);
  CheckArray("norms", norms, StatisticType(x), Size(x) / length);
  job.g = Data(g);
  job.out = Data(*dx);
  job.slope_at_zero = slope_at_zero;
  runner.Run(LRNJAX_KERNEL(PlanL2), job);
}

}  // namespace lrnjax
