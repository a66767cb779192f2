// XLA's buffers, and checks on them. Exported programs call the entries directly, so each entry
// checks what its kernel assumes. A failed check throws, and Guarded turns that into an FFI error.
//
// The checks count elements and ignore the shape where they can, since vmap and sharding add
// leading axes to every operand and result.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "job.h"
#include "xla/ffi/api/ffi.h"

namespace lrnjax {

namespace ffi = xla::ffi;

using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;
using Ints = ffi::Span<const int64_t>;

inline int64_t Size(Input array) { return array.element_count(); }

// An optional array that is absent is passed as an empty one, and its data is null.
inline void* Data(Input array) { return Size(array) ? array.untyped_data() : nullptr; }
Input Absent();

// Runs `call`. If it throws, returns an error that names the entry.
ffi::Error Guarded(std::string_view entry, const std::function<void()>& call);

[[noreturn]] void Refuse(const std::string& message);

// The type of x, which must be a floating-point type.
Type CheckType(Input x);

// The type of the parameters and statistics that go with x.
ffi::DataType StatisticType(Input x);

void CheckArray(const char* name, Input array, ffi::DataType type, int64_t size);
void CheckOptionalArray(const char* name, Input array, ffi::DataType type, int64_t size);
void CheckLikeX(const char* name, Input array, Input x);
void CheckRange(const char* name, int64_t value, int64_t least, int64_t most);

// total / value, where `value` must be a positive divisor of `total`.
int64_t CheckDivides(const char* name, int64_t value, int64_t total);

// How many groups have parameters of their own, when each has `per_group` of them.
int64_t CheckGroups(const char* name, Input parameters, ffi::DataType type, int64_t per_group);

// Whether every group has the same parameters, as when sharding has copied them. Setting up a group
// can take longer than computing it, so an entry then makes one group of them all, unless it must
// give each its own gradients.
bool GroupsAreEqual(Input parameters, int64_t groups);

}  // namespace lrnjax
