#include "call.h"

#include <pybind11/numpy.h>

#include <bit>
#include <map>

#include "arguments.h"
#include "gil.h"

namespace accl::python {
namespace {

// Asking a dtype for its name runs Python code, so each is asked once.
DataType type_of(const py::dtype& dtype) {
  static std::map<int, DataType> by_number;
  if (const auto known = by_number.find(dtype.num()); known != by_number.end()) {
    return known->second;
  }
  const DataType type = type_named(std::string(py::str(dtype.attr("name"))));
  by_number.emplace(dtype.num(), type);
  return type;
}

bool is_plain(const py::array& array, Access access) {
  constexpr char kSwapped = std::endian::native == std::endian::little ? '>' : '<';
  return (array.flags() & py::array::c_style) != 0 && array.dtype().byteorder() != kSwapped &&
         (access == Access::kRead || array.writeable());
}

}  // namespace

Call::Array Call::read(py::handle object, Access access, const char* name) {
  if (py::isinstance<py::array>(object)) {
    auto array = py::reinterpret_borrow<py::array>(object);
    if (is_plain(array, access)) {
      const Array result{{const_cast<void*>(array.data()), static_cast<std::size_t>(array.size()),
                          type_of(array.dtype())},
                         array.ndim() == 0 ? 1 : static_cast<std::size_t>(array.shape()[0])};
      arrays_.push_back(std::move(array));
      return result;
    }
  }
  if (!staging_) staging_ = py::module_::import("accl._staging").attr("Staging")(stream_);
  const auto [address, count, type, device, rows] =
      staging_.attr("add")(object, name, access != Access::kWrite, access != Access::kRead)
          .cast<std::tuple<std::uintptr_t, std::size_t, std::string, int, std::size_t>>();
  on_gpu_ |= device != kHostMemory;
  return {{reinterpret_cast<void*>(address), count, type_named(type), device}, rows};
}

Buffer Call::add(py::handle array, Access access, const char* name) {
  return read(array, access, name).buffer;
}

Buffers Call::add_blocks(py::handle arrays, Access access, const char* name, py::handle splits) {
  Buffers blocks;
  if (py::isinstance<py::list>(arrays) || py::isinstance<py::tuple>(arrays)) {
    if (!splits.is_none()) refuse(std::string(name) + " is a list, so it takes no splits");
    for (const py::handle array : arrays) blocks.push_back(add(array, access, name));
    return blocks;
  }
  const auto [whole, rows] = read(arrays, access, name);
  if (splits.is_none()) {
    blocks.push_back(whole);
    return blocks;
  }

  const std::size_t row = rows == 0 ? 0 : whole.count / rows;
  std::size_t taken = 0;
  for (const py::handle split : splits) {
    const auto length = static_cast<std::size_t>(read_count(split, "a split"));
    if (length > rows - taken) {
      taken = rows + 1;
      break;
    }
    blocks.push_back({static_cast<std::byte*>(whole.data) + taken * row * size_of(whole.type),
                      length * row, whole.type, whole.device});
    taken += length;
  }
  if (taken != rows) {
    refuse("the splits " + std::string(py::str(splits)) + " do not add up to the " +
           std::to_string(rows) + " rows of " + name);
  }
  return blocks;
}

void* Call::cuda_stream() const {
  if (!on_gpu_) return nullptr;
  return reinterpret_cast<void*>(staging_.attr("stream").cast<std::uintptr_t>());
}

py::object Call::started(Work work) {
  work_ = std::move(work);
  return on_gpu_ ? staging_.attr("enqueue_copies")() : py::none();
}

bool Call::done() { return try_release() || work_.error() != nullptr; }

bool Call::wait(std::optional<std::chrono::milliseconds> limit) {
  bool finished = true;
  if (work_.done()) {
    if (const std::exception_ptr error = work_.error()) std::rethrow_exception(error);
  } else if (limit) {
    without_gil([&] { finished = work_.wait_for(*limit); });
  } else {
    without_gil([&] { work_.wait(); });
  }
  if (finished) release();
  return finished;
}

bool Call::try_release() {
  if (!work_.done()) return false;
  // A failed CUDA call is complete at once, while its stream may still write to the arrays.
  if (work_.error()) return !on_gpu_;
  // A copy, as Python code lets other threads in, and one of them may release this call.
  if (const py::object staging = staging_; staging && !read_flag(staging.attr("ready")())) {
    return false;
  }
  release();
  return true;
}

void Call::release() {
  if (const py::object staging = staging_) staging.attr("deliver")();
  // Freeing an array may run Python code too, so the members are emptied first.
  const py::object staging = std::move(staging_);
  const auto arrays = std::move(arrays_);
}

}  // namespace accl::python
