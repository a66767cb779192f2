// Typed FFI entries. Defining an Entry registers it, and ffi.cc finds it by its name.
//
// Exported programs hold an entry's name, operands and attributes, so a released entry never
// changes: a new format gets a new name.
#pragma once

#include <memory>
#include <string_view>
#include <type_traits>

#include "buffers.h"
#include "runner.h"

namespace lrnjax {

class Entry {
 public:
  // `function` takes the operands, the results, and the attributes with these names. The first
  // operand is x, and is never empty.
  template <class... Parameters, class... Names>
  Entry(std::string_view name, void (*function)(Runner, Parameters...), Names... attributes) {
    const auto call = [function](ffi::ThreadPool pool, std::string_view entry, std::string_view isa,
                                 Parameters... parameters) {
      return Guarded(entry, [&] { function(Runner(pool, isa), parameters...); });
    };
    const char* const names[] = {attributes..., nullptr};
    auto common = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<std::string_view>("entry");
    auto binding = Bind<Parameters...>(std::move(common).Attr<std::string_view>("isa"), names);
    Register(name, binding.To(call));
  }

 private:
  // Adds an operand, a result or an attribute to `binding` for each parameter.
  template <class First, class... Rest, class Binding>
  static auto Bind(Binding&& binding, const char* const* names) {
    const auto bind_first = [&] {
      if constexpr (std::is_same_v<First, Input>) {
        return std::move(binding).template Arg<ffi::AnyBuffer>();
      } else if constexpr (std::is_same_v<First, Output>) {
        return std::move(binding).template Ret<ffi::AnyBuffer>();
      } else {
        return std::move(binding).template Attr<First>(*names++);
      }
    };
    if constexpr (sizeof...(Rest) == 0) {
      return bind_first();
    } else {
      auto longer = bind_first();
      return Bind<Rest...>(std::move(longer), names);
    }
  }

  static void Register(std::string_view name, std::unique_ptr<ffi::Ffi> handler);
};

// The handler of calls that name no entry.
XLA_FFI_Error* CallFormat1(XLA_FFI_CallFrame* frame);

}  // namespace lrnjax
