// L2 normalization's slow path.
#include "redo/elements.h"

namespace {

using lrnjax::L2Job;

void RedoLine(const L2Job& job, int64_t line) {
  const Elements x(job.x, job.type), g(job.g, job.type), out(job.out, job.type);
  const Elements norms(job.norms, StatisticOf(job.type));
  const int64_t stride = job.axis.stride;
  const int64_t begin = line / stride * job.axis.period + line % stride;
  const int64_t end = begin + job.axis.period;

  bool is_finite = true;
  for (int64_t i = begin; i < end; i += stride) is_finite &= std::isfinite(out[i]);
  if (is_finite) return;

  Unbounded squares = 0;
  for (int64_t i = begin; i < end; i += stride) squares += Unbounded(x[i]) * x[i];
  const Unbounded norm = Pow(squares, 0.5);
  const bool is_clamped = norm < job.epsilon;
  const Unbounded divisor = norm.IsZero() ? 1 : is_clamped ? job.epsilon : norm;
  if (!g) {
    if (norms) norms.Set(line, norm);
    for (int64_t i = begin; i < end; i += stride) out.Set(i, x[i] / divisor);
    return;
  }

  Unbounded g_dot_y = 0;
  for (int64_t i = begin; i < end && !is_clamped; i += stride) g_dot_y += x[i] / divisor * g[i];
  const Unbounded slope = norm.IsZero() ? job.slope_at_zero : 1 / divisor;
  for (int64_t i = begin; i < end; i += stride) {
    out.Set(i, (g[i] - x[i] / divisor * g_dot_y) * slope);
  }
}

}  // namespace

void lrnjax::RedoL2(const L2Job& job, Runs lines) {
  const int64_t count = job.elements / job.axis.period * job.axis.stride;
  ForEachIndex(lines, count, [&](int64_t line) { RedoLine(job, line); });
}
