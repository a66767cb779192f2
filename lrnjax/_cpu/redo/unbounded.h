// A number with the precision of a double and an exponent of its own, so that no formula here can
// overflow or underflow it. (`long double` is only a double on some platforms.)
#pragma once

#include <algorithm>
#include <cmath>

namespace {

class Unbounded {
 public:
  // mantissa * 2^exponent. The mantissa stays as it is while a product of two would fit.
  Unbounded(double mantissa = 0, int exponent = 0) : mantissa_(mantissa), exponent_(exponent) {
    const double size = std::abs(mantissa);
    if (size > 0x1p400 || size < 0x1p-400) Normalize();
  }

  double Rounded() const { return exponent_ ? std::ldexp(mantissa_, exponent_) : mantissa_; }
  bool IsZero() const { return mantissa_ == 0; }
  bool IsInfinite() const { return std::isinf(mantissa_); }

  friend Unbounded operator*(Unbounded a, Unbounded b) {
    return {a.mantissa_ * b.mantissa_, a.exponent_ + b.exponent_};
  }
  friend Unbounded operator/(Unbounded a, Unbounded b) {
    return {a.mantissa_ / b.mantissa_, a.exponent_ - b.exponent_};
  }
  friend Unbounded operator+(Unbounded a, Unbounded b) {
    if (a.exponent_ == b.exponent_) return {a.mantissa_ + b.mantissa_, a.exponent_};
    if (a.IsZero() || b.IsZero()) return a.IsZero() ? b : a;
    if (a.exponent_ < b.exponent_) std::swap(a, b);
    return {a.mantissa_ + std::ldexp(b.mantissa_, b.exponent_ - a.exponent_), a.exponent_};
  }
  friend Unbounded operator-(Unbounded a, Unbounded b) { return a + -1 * b; }
  friend bool operator<(Unbounded a, Unbounded b) { return (a - b).mantissa_ < 0; }
  void operator+=(Unbounded b) { *this = *this + b; }

  friend Unbounded Log(Unbounded a) { return std::log(a.mantissa_) + a.exponent_ * std::log(2.0); }

  friend Unbounded Pow(Unbounded a, double p) {
    if (p == 0) return 1;
    if (a.mantissa_ < 0) return NAN;
    if (a.IsZero() || !std::isfinite(a.mantissa_ * p)) return std::pow(a.mantissa_, p);
    a.Normalize();
    // The result is 2^(head + rest). `head` is large, so its rounding error goes into `rest`.
    const double head = p * a.exponent_;
    const double rest = std::fma(p, a.exponent_, -head) + p * std::log2(a.mantissa_);
    const double whole = std::round(head + rest);
    if (std::abs(whole) > kFarthest) return {1, whole > 0 ? kFarthest : -kFarthest};
    return {std::exp2(head - whole + rest), static_cast<int>(whole)};
  }

 private:
  // No product with a few doubles brings a number with this exponent back into their range.
  static constexpr int kFarthest = 1 << 20;

  void Normalize() {
    int shift = 0;
    if (!IsZero() && std::isfinite(mantissa_)) mantissa_ = std::frexp(mantissa_, &shift);
    exponent_ += shift;
  }

  double mantissa_;
  int exponent_;
};

}  // namespace
