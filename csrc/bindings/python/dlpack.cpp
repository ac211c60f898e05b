#include <cstdint>

#include "arguments.h"
#include "bind.h"

namespace accl::python {
namespace {

// The parts of DLPack's ABI that a reader needs. No package that we depend on ships its header.
struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device;
  std::int32_t dimensions;
  std::uint8_t type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // In elements. Null means contiguous.
  std::uint64_t byte_offset;
};

struct VersionedTensor {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

constexpr std::uint64_t kReadOnly = 1;
constexpr std::uint64_t kIsCopy = 2;  // Writes to it would not reach the user's array.

py::tuple to_tuple(const std::int64_t* numbers, std::int32_t count) {
  py::tuple result(count);
  for (std::int32_t i = 0; i < count; ++i) result[i] = numbers[i];
  return result;
}

py::tuple describe(const Tensor& tensor, bool writable) {
  if (tensor.lanes != 1) refuse("DLPack tensors of vector elements are not supported");
  const py::object strides = tensor.strides == nullptr
                                 ? py::object(py::none())
                                 : to_tuple(tensor.strides, tensor.dimensions);
  return py::make_tuple(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset,
                        tensor.type_code, tensor.bits, to_tuple(tensor.shape, tensor.dimensions),
                        strides, writable);
}

// The capsule is not marked as consumed, so it keeps the tensor alive and frees it in the end.
py::tuple read_dlpack(const py::capsule& capsule) {
  const std::string name = capsule.name() != nullptr ? capsule.name() : "";
  if (name == "dltensor") return describe(*capsule.get_pointer<Tensor>(), true);
  if (name != "dltensor_versioned") refuse("__dlpack__ returned a capsule named \"" + name + '"');
  const auto& versioned = *capsule.get_pointer<VersionedTensor>();
  if (versioned.major != 1) {
    refuse("DLPack " + std::to_string(versioned.major) + " is not supported");
  }
  return describe(versioned.tensor, (versioned.flags & (kReadOnly | kIsCopy)) == 0);
}

}  // namespace

void bind_dlpack(py::module_& module) { module.def("read_dlpack", read_dlpack); }

}  // namespace accl::python
