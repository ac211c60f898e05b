#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>

#include "accl/communicator.h"
#include "fusion.h"
#include "short_list.h"

namespace accl::python {

namespace py = pybind11;

enum class Access : std::uint8_t { kRead, kWrite, kReadWrite };

// Arrays that are not of numbers, such as strings, dates and records, can only be moved.
enum class Contents : std::uint8_t { kNumbers, kOneType, kAnyTypes };

using Buffers = ShortList<Buffer, 1>;

// One call's arrays, from reading them until the core is done with them. Use it under the GIL.
//
// Contiguous NumPy arrays are read here. Any other array goes to accl._staging.Staging, which
// finds its address or stands a contiguous copy in for it.
class Call {
 public:
  struct Array {
    Buffer buffer;
    std::size_t rows;  // The length of the first axis.
  };

  // `stream` must live until the last array has been added.
  explicit Call(py::handle stream = Py_None) : stream_(stream) {}

  // Comes before the arrays. One that is not of numbers is then given as its bytes.
  void allow(Contents contents) { contents_ = contents; }
  // `name` is the argument's, for errors.
  Buffer add(py::handle array, Access access, const char* name);
  Array read(py::handle object, Access access, const char* name);  // The same, with its rows.
  // A list of arrays, or a single one. `splits` is None, or cuts a single one along its first axis.
  Buffers add_blocks(py::handle arrays, Access access, const char* name,
                     py::handle splits = Py_None);
  // Of the array that was added last.
  const Format& format() const { return format_; }
  // Returns the calls to make for a list of host arrays.
  const std::vector<Sides>& fuse(std::span<const Sides> arrays, std::size_t most_bytes);

  // What ranks must agree on that the core's signatures leave out, as "on dtype U3". Often empty.
  std::string terms;
  // For a host receive or a probe: an accl.Status to fill in, and a function of an accl.Status and
  // the bytes of a receive that had no buffer, which makes the call's result. Either may be null.
  py::object status_to_fill;
  py::object decode;
  bool must_block = false;
  // Whether the program has waited for it, after which wait_any passes over it.
  bool is_collected = false;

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
  const Work& work() const { return work_; }
  // What a blocking call returns. For a call that has succeeded.
  py::object result();

 private:
  void note_format(const Format& format, const std::string& dtype, const char* name);
  // Runs a step of Python code, which must bear repeating, on the call's Staging.
  template <typename Step>
  py::object stage(const Step& step);
  void release();

  py::handle stream_;
  ShortList<py::object, 2> arrays_;
  py::object staging_;
  Work work_;
  std::unique_ptr<Fusion> fusion_;
  py::object result_;
  Format format_;
  std::exception_ptr put_off_;
  Contents contents_ = Contents::kNumbers;
  bool has_array_ = false;
  bool is_started_ = false;
  bool on_gpu_ = false;
  bool has_unknown_stream_ = false;
};

// An accl.Status, or None.
py::object status_of(const std::optional<Message>& message);

}  // namespace accl::python
