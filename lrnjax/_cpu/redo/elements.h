// An array of any floating-point type, read and written one element at a time.
#pragma once

#include "arrays.h"
#include "redo/redo.h"
#include "redo/unbounded.h"

namespace {

using lrnjax::Runs;
using lrnjax::Type;

class Elements {
 public:
  // The elements of `all` from `first` on. `all` may be null.
  Elements(const void* all, Type type, int64_t first = 0)
      : all_(const_cast<void*>(all)), type_(type), first_(first) {}

  explicit operator bool() const { return all_; }

  double operator[](int64_t i) const {
    if (type_ == Type::kF32) return *At<float>(i);
    if (type_ == Type::kF64) return *At<double>(i);
    return type_ == Type::kF16 ? Widen(At<F16>(i)) : Widen(At<BF16>(i));
  }

  void Set(int64_t i, Unbounded value) const {
    const double rounded = value.Rounded();
    if (type_ == Type::kF16) return Narrow(At<F16>(i), rounded);
    if (type_ == Type::kBF16) return Narrow(At<BF16>(i), rounded);
    if (type_ == Type::kF32) *At<float>(i) = static_cast<float>(rounded);
    if (type_ == Type::kF64) *At<double>(i) = rounded;
  }

 private:
  template <class T>
  T* At(int64_t i) const {
    return static_cast<T*>(all_) + first_ + i;
  }

  // The kernels' own conversions, so that both paths round alike.
  template <class T>
  static float Widen(const T* element) {
    const T lanes[Pack<float>::kSize] = {*element};
    return Load(lanes).v[0][0];
  }
  template <class T>
  static void Narrow(T* element, float value) {
    T lanes[Pack<float>::kSize];
    Store(lanes, Splat(value));
    *element = lanes[0];
  }

  void* all_;
  Type type_;
  int64_t first_;
};

// The type of the parameters and statistics that go with an x of this type.
inline Type StatisticOf(Type type) { return type == Type::kF64 ? type : Type::kF32; }

// Calls f(i) for each index in the runs that is below `end`.
template <class Function>
void ForEachIndex(Runs runs, int64_t end, Function f) {
  for (int64_t run = 0; run < runs.count; ++run) {
    const int64_t begin = runs.begin + run * runs.pitch;
    for (int64_t i = begin; i < Min(begin + runs.width, end); ++i) f(i);
  }
}

}  // namespace
