// LRN's slow path, which the fused LRN-pool shares. lrn/lrn.cc has the formulas.
#include <limits>
#include <vector>

#include "redo/elements.h"

namespace {

using lrnjax::Axis;
using lrnjax::LrnJob;

class SlowLrn {
 public:
  SlowLrn(const LrnJob& job, int64_t group)
      : job_(job),
        x_(job.x, job.type, group * job.elements),
        g_(job.g, job.type, group * job.elements),
        out_(job.out, job.type, group * job.elements),
        saved_scale_(job.scale, StatisticOf(job.type), group * job.elements),
        weights_(job.weights, StatisticOf(job.type), group * job.taps),
        constants_(job.constants, StatisticOf(job.type), group * lrnjax::kConstants),
        a_(constants_[lrnjax::kA]),
        beta_(constants_[lrnjax::kBeta]),
        k_(constants_[lrnjax::kK]),
        known_terms_(job.g ? Min(Span(job), kMostKnownTerms) : 0) {}

  bool IsFinite(int64_t i) const { return std::isfinite(out_[i]); }

  void Forward(int64_t i) const {
    const Unbounded scale = Scale(i);
    if (saved_scale_) saved_scale_.Set(i, scale);
    out_.Set(i, x_[i] * Power(scale));
  }

  void Backward(int64_t i) {
    Unbounded sum = 0;
    ForWindowsHolding(i, [&](int64_t tap, int64_t j) { sum += Weight(tap) * TermsAt(j).term; });
    const Unbounded direct = TermsAt(i).direct;
    // Without a factor, a neighbour that is not finite has no effect.
    out_.Set(i, a_ == 0 || beta_ == 0 ? direct : direct - 2 * sum * a_ * beta_ * x_[i]);
  }

  // Adds to the gradients what the kernel counts with element i.
  void AddGrads(int64_t i, std::vector<Unbounded>& sums) {
    const Unbounded square = Unbounded(x_[i]) * x_[i];
    ForWindowsHolding(i, [&](int64_t tap, int64_t j) {
      const Unbounded product = TermsAt(j).term * square * -beta_;
      sums[lrnjax::kA] += product * Weight(tap);
      if (job_.weight_grads) sums[lrnjax::kConstants + tap] += product * a_;
    });
    const Terms own = TermsAt(i);
    if (!own.scale.IsZero()) sums[lrnjax::kBeta] += own.direct * -x_[i] * Log(own.scale);
    sums[lrnjax::kK] += own.term * -beta_;
  }

 private:
  static constexpr int64_t kMostKnownTerms = 65521;  // a prime, so that no stride collides

  struct Terms {
    int64_t index = -1;
    Unbounded scale, direct, term;
  };

  // Elements from a window's first to its last.
  static int64_t Span(const LrnJob& job) {
    int64_t span = 1;
    for (int i = 0; i < job.axis_count; ++i) {
      span += (job.axes[i].before + job.axes[i].after) * job.axes[i].stride;
    }
    return span;
  }

  double Weight(int64_t tap) const { return weights_ ? weights_[tap] : 1; }

  Unbounded Scale(int64_t i) const {
    Unbounded sum = 0;
    ForTaps(i, 1, [&](int64_t tap, int64_t j) { sum += Unbounded(x_[j]) * x_[j] * Weight(tap); });
    return a_ == 0 && sum.IsInfinite() ? k_ : k_ + a_ * sum;
  }

  // The saved scale, unless rounding has lost it.
  Unbounded BackwardScale(int64_t i) const {
    if (!saved_scale_) return Scale(i);
    const double saved = saved_scale_[i];
    if (saved == 0 && g_[i] == 0) return 0;  // as in padding, which counts only as a neighbour
    const double least = job_.type == Type::kF64 ? std::numeric_limits<double>::min()
                                                 : std::numeric_limits<float>::min();
    return std::abs(saved) < least || std::isinf(saved) ? Scale(i) : saved;
  }

  Unbounded Power(Unbounded scale) const { return scale.IsZero() ? 0 : Pow(scale, -beta_); }

  // Remembers recent terms, or an element would cost the square of the window's size.
  const Terms& TermsAt(int64_t i) {
    Terms& terms = known_terms_[i % known_terms_.size()];
    if (terms.index != i) {
      const Unbounded scale = BackwardScale(i);
      const Unbounded direct = g_[i] * Power(scale);
      terms = {i, scale, direct, direct * (scale.IsZero() ? 0 : x_[i] / scale)};
    }
    return terms;
  }

  // Calls f(tap, j) for each j whose window holds i, as that tap.
  template <class Function>
  void ForWindowsHolding(int64_t i, Function f) const {
    ForTaps(i, -1, f);
  }

  // Calls f(tap, j) for each tap that lies inside the array. A `sign` of -1 mirrors the window.
  template <class Function>
  void ForTaps(int64_t i, int sign, Function f) const {
    const Axis rows = job_.axis_count == 2 ? job_.axes[0] : Axis{1, 1, 0, 0};
    const Axis columns = job_.axes[job_.axis_count - 1];
    const int64_t in_rows = i % rows.period;
    const int64_t in_columns = i % columns.period;
    int64_t tap = 0;
    for (int64_t r = -rows.before; r <= rows.after; ++r) {
      for (int64_t c = -columns.before; c <= columns.after; ++c, ++tap) {
        const int64_t down = sign * r * rows.stride;
        const int64_t across = sign * c * columns.stride;
        if (in_rows + down < 0 || in_rows + down >= rows.period) continue;
        if (in_columns + across < 0 || in_columns + across >= columns.period) continue;
        f(tap, i + down + across);
      }
    }
  }

  const LrnJob& job_;
  const Elements x_, g_, out_, saved_scale_, weights_, constants_;
  const double a_, beta_, k_;
  std::vector<Terms> known_terms_;
};

}  // namespace

void lrnjax::RedoLrn(const LrnJob& job, int64_t group, Runs elements, double* sums) {
  SlowLrn lrn(job, group);
  ForEachIndex(elements, job.elements, [&](int64_t i) {
    if (!lrn.IsFinite(i)) job.g ? lrn.Backward(i) : lrn.Forward(i);
  });

  const int64_t count = job.weight_grads ? kConstants + job.taps : job.constant_grads * kConstants;
  if (std::all_of(sums, sums + count, [](double sum) { return std::isfinite(sum); })) return;
  std::vector<Unbounded> totals(count);
  ForEachIndex(elements, job.elements, [&](int64_t i) { lrn.AddGrads(i, totals); });
  for (int64_t i = 0; i < count; ++i) sums[i] = totals[i].Rounded();
}
