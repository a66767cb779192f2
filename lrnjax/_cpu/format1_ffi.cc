// The first call format, which names no entry. lrnjax does not emit it, but exported programs do.
//
// Operands: constants, x, and for the backward pass g and perhaps the scale or norm.
// Results: y and perhaps the scale or norm, or dx.
// `constants` has a row of a, beta and k for each group; or for L2, epsilon and the slope at zero.
// `axes` holds stride, length, before and after for each window.
#include "entry.h"
#include "l2/l2.h"
#include "lrn/lrn.h"

namespace lrnjax {
namespace {

ffi::Error Normalize(ffi::ThreadPool pool, Input constants, Input x, ffi::RemainingArgs more,
                     Output out, ffi::RemainingRets more_out, Ints axes, bool l2,
                     std::string_view isa) {
  if (FindIsa(isa) == kNoIsa) return UnknownIsa(isa);
  if (Size(x) == 0) return ffi::Error::Success();
  Runner runner(pool, FindIsa(isa));

  const void* g = more.size() > 0 ? more.get<Input>(0)->untyped_data() : nullptr;
  void* statistic = more.size() > 1 ? more.get<Input>(1)->untyped_data() : nullptr;
  if (more_out.size() > 0) statistic = Data(*more_out.get<Input>(0));
  const auto axis = [&](int i) {
    return Axis{axes[4 * i], axes[4 * i] * axes[4 * i + 1], axes[4 * i + 2], axes[4 * i + 3]};
  };

  if (l2) {
    const auto constant = [&](int i) {
      return TypeOf(constants) == Type::kF64 ? constants.typed_data<double>()[i]
                                             : constants.typed_data<float>()[i];
    };
    L2Job job{};
    job.type = TypeOf(x), job.elements = Size(x), job.axis = axis(0);
    job.epsilon = constant(0), job.slope_at_zero = constant(1);
    job.x = Data(x), job.g = g, job.norms = statistic, job.out = Data(out);
    job.threads = runner.Threads(x);
    return runner.Run(LRNJAX_KERNEL(PlanL2), job);
  }
  LrnJob job{};
  job.type = TypeOf(x), job.groups = constants.dimensions()[0], job.elements = Size(x) / job.groups;
  job.axis_count = static_cast<int>(axes.size() / 4);
  for (int i = 0; i < job.axis_count; ++i) job.axes[i] = axis(i);
  job.constants = Data(constants);
  job.x = Data(x), job.g = g, job.statistic = statistic, job.out = Data(out);
  job.threads = runner.Threads(x);
  return runner.Run(LRNJAX_KERNEL(PlanLrn), job);
}

XLA_FFI_DEFINE_HANDLER(handler, Normalize,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<Input>()
                           .Arg<Input>()
                           .RemainingArgs()
                           .Ret<Input>()
                           .RemainingRets()
                           .Attr<Ints>("axes")
                           .Attr<bool>("l2")
                           .Attr<std::string_view>("isa"));

}  // namespace

XLA_FFI_Error* CallFormat1(XLA_FFI_CallFrame* frame) { return handler(frame); }

}  // namespace lrnjax
