// The first call format, which names no entry. lrnjax does not emit it, but exported programs do.
// This file translates such a call to today's entries.
//
// Operands: constants, x, and for the backward pass g and perhaps the scale or norm.
// Results: y and perhaps the scale or norm, or dx.
// `constants` has a row of a, beta and k for each group; or for L2, epsilon and the slope at zero.
// `axes` holds stride, length, before and after for each window.
#include "entry.h"
#include "l2/ffi.h"
#include "lrn/ffi.h"

namespace lrnjax {
namespace {

struct Format1Call {
  Input constants, x;
  bool backward;
  Input g;
  Input statistic;  // the scale or norm: a result forward, and an operand backward
  Output out;
  Ints axes;
};

void RunL2(Runner runner, const Format1Call& call) {
  CheckArray("constants", call.constants, StatisticType(call.x), 2);
  CheckRange("the length of axes", call.axes.size(), 4, 4);
  const auto constant = [&](int i) {
    return call.constants.element_type() == ffi::F64 ? call.constants.typed_data<double>()[i]
                                                     : call.constants.typed_data<float>()[i];
  };
  const int64_t stride = call.axes[0];
  const int64_t length = call.axes[1];
  if (call.backward) {
    L2Backward(runner, call.x, call.g, call.statistic, call.out, stride, length, constant(0),
               constant(1));
  } else {
    L2Forward(runner, call.x, call.out, call.statistic, stride, length, constant(0));
  }
}

void RunLrn(Runner runner, const Format1Call& call) {
  if (call.backward) {
    LrnBackward(runner, call.x, call.constants, /*weights=*/Absent(), call.g, call.statistic,
                call.out, /*grads=*/Absent(), call.axes, /*constant_grads=*/false);
  } else {
    LrnForward(runner, call.x, call.constants, /*weights=*/Absent(), call.out, call.statistic,
               call.axes);
  }
}

ffi::Error Translate(ffi::ThreadPool pool, Input constants, Input x, ffi::RemainingArgs operands,
                     Output out, ffi::RemainingRets results, Ints axes, bool l2,
                     std::string_view isa) {
  return Guarded("format 1", [&] {
    const Runner runner(pool, isa);
    const bool backward = operands.size() > 0;
    CheckRange("the number of operands", 2 + operands.size(), 2, 4);
    CheckRange("the number of results", 1 + results.size(), 1, backward ? 1 : 2);
    if (Size(x) == 0) return;

    Format1Call call{constants, x, backward, Absent(), Absent(), out, axes};
    if (backward) call.g = *operands.get<Input>(0);
    if (operands.size() > 1) call.statistic = *operands.get<Input>(1);
    if (results.size() > 0) call.statistic = **results.get<Input>(0);
    if (l2) return RunL2(runner, call);
    RunLrn(runner, call);
  });
}

XLA_FFI_DEFINE_HANDLER(handler, Translate,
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
