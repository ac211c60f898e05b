#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <exception>
#include <optional>

#include "accl/communicator.h"
#include "short_list.h"

namespace accl::python {

namespace py = pybind11;

enum class Access : std::uint8_t { kRead, kWrite, kReadWrite };

using Buffers = ShortList<Buffer, 1>;

// One call's arrays, from reading them until the core is done with them. Use it under the GIL.
//
// Contiguous NumPy arrays are read here. Any other array goes to accl._staging.Staging, which
// finds its address or stands a contiguous copy in for it.
class Call {
 public:
  // `stream` must live until the last array has been added.
  explicit Call(py::handle stream = Py_None) : stream_(stream) {}

  // `name` is the argument's, for errors.
  Buffer add(py::handle array, Access access, const char* name);
  // A list of arrays, or a single one. `splits` is None, or cuts a single one along its first axis.
  Buffers add_blocks(py::handle arrays, Access access, const char* name,
                     py::handle splits = Py_None);

  bool on_gpu() const { return on_gpu_; }
  void* cuda_stream();
  // Whether an array's library may go on to use it on a stream that does not wait for the call.
  bool has_unknown_stream() const { return has_unknown_stream_; }
  // Throws what a signal handler raised while the call was being made, if it did.
  void raise_put_off();

  // Follows the core's call. Returns an object that a CUDA graph will use, or None.
  py::object started(Work work);
  // Whether wait() would return at once.
  bool done();
  // Waits, delivers strided outputs and lets the arrays go. Returns false if `limit` passed first.
  bool wait(std::optional<std::chrono::milliseconds> limit = {});
  // As wait(), if that would not block, but keeps an error for the caller of wait(). Returns
  // whether the call can be forgotten.
  bool try_release();
  int source() const { return work_.source(); }

 private:
  struct Array {
    Buffer buffer;
    std::size_t rows;  // The length of the first axis.
  };

  Array read(py::handle object, Access access, const char* name);
  // Runs a step of Python code, which must bear repeating, on the call's Staging.
  template <typename Step>
  py::object stage(const Step& step);
  void release();

  py::handle stream_;
  ShortList<py::object, 2> arrays_;
  py::object staging_;
  Work work_;
  std::exception_ptr put_off_;
  bool is_started_ = false;
  bool on_gpu_ = false;
  bool has_unknown_stream_ = false;
};

}  // namespace accl::python
