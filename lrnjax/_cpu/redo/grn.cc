// Global response normalization's slow path.
#include <vector>

#include "redo/elements.h"

namespace {

using lrnjax::GrnJob;

class SlowGrn {
 public:
  SlowGrn(const GrnJob& job, int64_t image)
      : job_(job),
        x_(job.x, job.type, image * job.channels * job.positions),
        g_(job.g, job.type, image * job.channels * job.positions),
        out_(job.out, job.type, image * job.channels * job.positions),
        mask_(job.mask, StatisticOf(job.type), image * job.positions),
        gamma_(OfChannels(job.gamma, image / (job.images / job.groups))),
        beta_(OfChannels(job.beta, image / (job.images / job.groups))),
        saved_norms_(OfChannels(job.norms, image)),
        sum_gx_(OfChannels(job.sum_gx, image)),
        sum_g_(OfChannels(job.sum_g, image)) {
    Unbounded total = 0;
    for (int64_t c = 0; c < job.channels; ++c) {
      Unbounded squares = 0;
      for (int64_t p = 0; p < job.positions; ++p) squares += Counted(c, p) * Counted(c, p);
      norms_.push_back(Pow(squares, 0.5));
      total += norms_[c];
    }
    divisor_ = total / job.channels + job.epsilon;
    if (divisor_.IsZero()) divisor_ = 1;
  }

  void Forward(int64_t begin, int64_t end) const {
    for (int64_t c = begin; c < end; ++c) {
      const Unbounded gain = Gain(c);
      for (int64_t p = 0; p < job_.positions; ++p) {
        out_.Set(Index(c, p), x_[Index(c, p)] * gain + beta_[c]);
      }
    }
  }

  void Backward(int64_t begin, int64_t end) const {
    Unbounded mean = 0;
    bool has_infinite_norm = false;
    for (int64_t c = 0; c < job_.channels; ++c) {
      mean += gamma_[c] * SumOfGx(c) * Relative(c) / job_.channels;
      has_infinite_norm |= std::isinf(saved_norms_[c]);
    }
    for (int64_t c = begin; c < end; ++c) {
      const Unbounded gain = Gain(c);
      const Unbounded sum_gx = SumOfGx(c);
      const Unbounded norm_grad = (gamma_[c] * sum_gx - mean) / divisor_;
      const Unbounded slope = norms_[c].IsZero() ? 0 : norm_grad / norms_[c];
      Unbounded sum_g = 0;
      for (int64_t p = 0; p < job_.positions; ++p) {
        sum_g += g_[Index(c, p)];
        out_.Set(Index(c, p), g_[Index(c, p)] * gain + Counted(c, p) * slope);
      }
      sum_gx_.Set(c, has_infinite_norm ? sum_gx * Relative(c) : sum_gx);
      sum_g_.Set(c, sum_g);
    }
  }

 private:
  Elements OfChannels(const void* all, int64_t row) const {
    return {all, StatisticOf(job_.type), row * job_.channels};
  }

  int64_t Index(int64_t c, int64_t p) const {
    return job_.channels_last ? p * job_.channels + c : c * job_.positions + p;
  }
  bool IsUnmasked(int64_t p) const { return !mask_ || mask_[p] > 0; }

  // x where it counts towards the norm, and 0 elsewhere.
  Unbounded Counted(int64_t c, int64_t p) const { return IsUnmasked(p) ? x_[Index(c, p)] : 0; }

  Unbounded Relative(int64_t c) const { return norms_[c] / divisor_; }
  Unbounded Gain(int64_t c) const { return 1 + gamma_[c] * Relative(c); }

  Unbounded SumOfGx(int64_t c) const {
    Unbounded sum = 0;
    for (int64_t p = 0; p < job_.positions; ++p) {
      const double x = x_[Index(c, p)];
      if (IsUnmasked(p) || std::isfinite(x)) sum += Unbounded(x) * g_[Index(c, p)];
    }
    return sum;
  }

  const GrnJob& job_;
  const Elements x_, g_, out_, mask_, gamma_, beta_, saved_norms_, sum_gx_, sum_g_;
  std::vector<Unbounded> norms_;
  Unbounded divisor_;
};

}  // namespace

void lrnjax::RedoGrn(const GrnJob& job, int64_t image, int64_t begin, int64_t end) {
  const SlowGrn grn(job, image);
  job.g ? grn.Backward(begin, end) : grn.Forward(begin, end);
}
