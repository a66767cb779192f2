// Global response normalization's FFI entries. x is (images, positions, channels) if
// `channels_last`, and else (images, channels, positions). `mask` is optional.
//
// The caller multiplies `sum_gx` by the relative norms, to get the gradient of gamma. It cannot do
// that for an image with an infinite norm, so there `sum_gx` is already the product.
#include <vector>

#include "entry.h"
#include "grn/grn.h"

namespace lrnjax {
namespace {

GrnJob MakeJob(const Runner& runner, Input x, Input mask, Input gamma, Input norms,
               int64_t channels, int64_t positions, bool channels_last, double epsilon) {
  GrnJob job{};
  job.type = CheckType(x);
  job.images = CheckDivides("positions", positions, CheckDivides("channels", channels, Size(x)));
  job.groups = CheckGroups("gamma", gamma, StatisticType(x), channels);
  CheckDivides("the number of groups", job.groups, job.images);
  CheckOptionalArray("mask", mask, StatisticType(x), job.images * positions);
  CheckArray("norms", norms, StatisticType(x), job.images * channels);
  job.channels = channels;
  job.positions = positions;
  job.channels_last = channels_last;
  job.epsilon = epsilon;
  job.x = Data(x);
  job.mask = Data(mask);
  job.gamma = Data(gamma);
  job.norms = Data(norms);
  job.threads = runner.Threads(x);
  return job;
}

// A task is a whole image, unless there are fewer images than threads. Then threads share each
// image, and all of its sums must be done before any of its result.
void RunPasses(Runner runner, GrnJob job) {
  if (job.images >= job.threads) {
    job.passes = GrnPasses::kBoth;
    return runner.Run(LRNJAX_KERNEL(PlanGrn), job);
  }
  std::vector<double> boosted_sum_gx(job.g ? job.images * job.channels : 0);  // room for any type
  job.boosted_sum_gx = boosted_sum_gx.data();
  for (const GrnPasses pass : {GrnPasses::kSums, GrnPasses::kResult}) {
    job.passes = pass;
    runner.Run(LRNJAX_KERNEL(PlanGrn), job);
  }
}

void Forward(Runner runner, Input x, Input mask, Input gamma, Input beta, Output y, Output norms,
             int64_t channels, int64_t positions, bool channels_last, double epsilon) {
  GrnJob job = MakeJob(runner, x, mask, gamma, *norms, channels, positions, channels_last, epsilon);
  CheckArray("beta", beta, StatisticType(x), Size(gamma));
  CheckLikeX("y", *y, x);
  job.beta = Data(beta);
  job.out = Data(*y);
  RunPasses(runner, job);
}

void Backward(Runner runner, Input x, Input mask, Input gamma, Input norms, Input g, Output dx,
              Output sum_gx, Output sum_g, int64_t channels, int64_t positions, bool channels_last,
              double epsilon) {
  GrnJob job = MakeJob(runner, x, mask, gamma, norms, channels, positions, channels_last, epsilon);
  CheckLikeX("g", g, x);
  CheckLikeX("dx", *dx, x);
  CheckArray("sum_gx", *sum_gx, StatisticType(x), Size(norms));
  CheckArray("sum_g", *sum_g, StatisticType(x), Size(norms));
  job.g = Data(g);
  job.out = Data(*dx);
  job.sum_gx = Data(*sum_gx);
  job.sum_g = Data(*sum_g);
  RunPasses(runner, job);
}

const Entry forward("grn_forward", Forward, "channels", "positions", "channels_last", "epsilon");
const Entry backward("grn_backward", Backward, "channels", "positions", "channels_last", "epsilon");

}  // namespace
}  // namespace lrnjax
