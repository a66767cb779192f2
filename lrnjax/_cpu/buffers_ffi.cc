#include <cstring>
#include <new>
#include <sstream>
#include <stdexcept>

#include "buffers.h"

namespace lrnjax {
namespace {

template <class... Parts>
std::string Join(Parts... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

std::string Describe(int64_t size, ffi::DataType type) { return Join(size, " elements of ", type); }
std::string Describe(Input array) { return Describe(Size(array), array.element_type()); }

}  // namespace

Input Absent() {
  static int64_t length = 0;
  static const XLA_FFI_Buffer buffer{
      XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_F32, nullptr, 1, &length};
  return Input(&buffer);
}

ffi::Error Guarded(std::string_view entry, const std::function<void()>& call) {
  try {
    call();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, Join("lrnjax: ", entry, ": out of memory")};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(Join("lrnjax: ", entry, ": ", error.what()));
  }
}

void Refuse(const std::string& message) { throw std::invalid_argument(message); }

Type CheckType(Input x) {
  switch (x.element_type()) {
    case ffi::F16:
      return Type::kF16;
    case ffi::BF16:
      return Type::kBF16;
    case ffi::F32:
      return Type::kF32;
    case ffi::F64:
      return Type::kF64;
    default:
      Refuse(Join("x must be F16, BF16, F32 or F64, got ", x.element_type()));
  }
}

ffi::DataType StatisticType(Input x) { return x.element_type() == ffi::F64 ? ffi::F64 : ffi::F32; }

void CheckArray(const char* name, Input array, ffi::DataType type, int64_t size) {
  if (array.element_type() != type || Size(array) != size) {
    Refuse(Join(name, " must have ", Describe(size, type), ", got ", Describe(array)));
  }
}

void CheckOptionalArray(const char* name, Input array, ffi::DataType type, int64_t size) {
  if (Size(array) > 0) CheckArray(name, array, type, size);
}

void CheckLikeX(const char* name, Input array, Input x) {
  CheckArray(name, array, x.element_type(), Size(x));
}

void CheckRange(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  if (least == most) Refuse(Join(name, " must be ", least, ", got ", value));
  if (most == INT64_MAX) Refuse(Join(name, " must be at least ", least, ", got ", value));
  Refuse(Join(name, " must be from ", least, " to ", most, ", got ", value));
}

int64_t CheckDivides(const char* name, int64_t value, int64_t total) {
  if (value < 1 || total % value != 0) {
    Refuse(Join(name, " must be a positive divisor of ", total, ", got ", value));
  }
  return total / value;
}

int64_t CheckGroups(const char* name, Input parameters, ffi::DataType type, int64_t per_group) {
  const int64_t size = Size(parameters);
  if (parameters.element_type() != type || size == 0 || size % per_group != 0) {
    Refuse(Join(name, " must have ", Describe(per_group, type), " for each group, got ",
                Describe(parameters)));
  }
  return size / per_group;
}

bool GroupsAreEqual(Input parameters, int64_t groups) {
  const char* const data = static_cast<const char*>(Data(parameters));
  const size_t per_group = parameters.size_bytes() / groups;
  return !data || std::memcmp(data, data + per_group, (groups - 1) * per_group) == 0;
}

}  // namespace lrnjax
