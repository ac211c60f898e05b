#include "call.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "arguments.h"
#include "gil.h"

namespace accl::python {
namespace {

// Asking a dtype for its name runs Python code, so each is asked once.
std::optional<DataType> type_of(const py::dtype& dtype) {
  static std::map<int, std::optional<DataType>> by_number;
  if (const auto known = by_number.find(dtype.num()); known != by_number.end()) {
    return known->second;
  }
  const std::optional<DataType> type = find_type(std::string(py::str(dtype.attr("name"))));
  by_number.emplace(dtype.num(), type);
  return type;
}

bool is_plain(const py::array& array, Access access) {
  constexpr char kSwapped = std::endian::native == std::endian::little ? '>' : '<';
  return (array.flags() & py::array::c_style) != 0 && array.dtype().byteorder() != kSwapped &&
         (access == Access::kRead || array.writeable());
}

// It runs no Python code, so no signal handler sees some of the outputs without the others.
void copy_to_host_outputs(const py::object& staging) {
  const py::object lock = staging.attr("delivering");
  lock.attr("acquire")();
  const py::object copies = staging.attr("host_copies");
  try {
    while (py::len(copies) != 0) copies.attr("popleft")()();
  } catch (...) {
    lock.attr("release")();
    throw;
  }
  lock.attr("release")();
}

// It runs no Python code either.
void fill_status(py::handle status, const Message& message) {
  std::string_view dtype = name_of(message.type);
  if (message.format != Format::kNumbers)
    dtype = message.format == Format::kObject ? "object" : "void";
  status.attr("source") = message.source;
  status.attr("tag") = message.tag;
  status.attr("count") = message.format == Format::kObject ? 1 : message.count;
  status.attr("nbytes") = message.bytes;
  status.attr("dtype") = dtype;
}

}  // namespace

py::object status_of(const std::optional<Message>& message) {
  if (!message) return py::none();
  const py::object type = py::module_::import("accl.transfers").attr("Status");
  py::object status = type.attr("__new__")(type);
  fill_status(status, *message);
  return status;
}

// A signal handler may raise in the midst of any Python code. Taking that for a bad argument would
// fail the group, and only a second try tells the two apart.
template <typename Step>
py::object Call::stage(const Step& step) {
  const auto attempt = [&] {
    if (!staging_) staging_ = py::module_::import("accl._staging").attr("Staging")(stream_);
    return step(staging_);
  };
  try {
    return attempt();
  } catch (const py::error_already_set& error) {
    // Ctrl-C need not begin a call that it would only have to end.
    if (!is_started_ && error.matches(PyExc_KeyboardInterrupt)) throw;
    const std::exception_ptr first = std::current_exception();
    py::object result = attempt();
    if (!put_off_) put_off_ = first;
    return result;
  }
}

void Call::note_format(const Format& format, const std::string& dtype, const char* name) {
  if (contents_ == Contents::kOneType) {
    if (has_array_ && format.code != format_.code) {
      refuse(std::string(name) + " has another dtype than the call's other data");
    }
    if (format.code != Format::kNumbers) terms = "on dtype " + dtype;
  }
  has_array_ = true;
  format_ = format;
}

Call::Array Call::read(py::handle object, Access access, const char* name) {
  if (py::isinstance<py::array>(object)) {
    auto array = py::reinterpret_borrow<py::array>(object);
    if (const auto type = is_plain(array, access) ? type_of(array.dtype()) : std::nullopt) {
      const Array result{
          {const_cast<void*>(array.data()), static_cast<std::size_t>(array.size()), *type},
          array.ndim() == 0 ? 1 : static_cast<std::size_t>(array.shape()[0])};
      arrays_.push_back(std::move(array));
      note_format({}, {}, name);
      return result;
    }
  }
  using Added = std::tuple<std::uintptr_t, std::size_t, std::string, int, std::size_t,
                           std::uint32_t, std::size_t>;
  const auto [address, count, type, device, rows, code, item_bytes] =
      stage([&](const py::object& staging) {
        return staging.attr("add")(object, name, access != Access::kWrite, access != Access::kRead,
                                   contents_ != Contents::kNumbers);
      }).cast<Added>();
  on_gpu_ |= device != kHostMemory;
  void* const data = reinterpret_cast<void*>(address);
  if (code == Format::kNumbers) {
    note_format({}, {}, name);
    return {{data, count, type_named(type), device}, rows};
  }
  note_format({code, std::max<std::size_t>(item_bytes, 1)}, type, name);
  return {{data, count * item_bytes, DataType::kUInt8, device}, rows};
}

const std::vector<Sides>& Call::fuse(std::span<const Sides> arrays, std::size_t most_bytes) {
  fusion_ = std::make_unique<Fusion>(arrays, most_bytes);
  return fusion_->calls();
}

Buffer Call::add(py::handle array, Access access, const char* name) {
  return read(array, access, name).buffer;
}

Buffers Call::add_blocks(py::handle arrays, Access access, const char* name, py::handle splits) {
  Buffers blocks;
  if (is_list(arrays)) {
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

void* Call::cuda_stream() {
  if (!on_gpu_ && stream_.is_none()) return nullptr;
  const py::object stream = stage([](const py::object& staging) { return staging.attr("stream"); });
  return reinterpret_cast<void*>(stream.cast<std::uintptr_t>());
}

py::object Call::started(Work work) {
  work_ = std::move(work);
  is_started_ = true;
  if (!on_gpu_) return py::none();
  has_unknown_stream_ = read_flag(staging_.attr("has_unknown_stream"));
  return stage([](const py::object& staging) { return staging.attr("enqueue_copies")(); });
}

void Call::raise_put_off() {
  if (put_off_) std::rethrow_exception(std::exchange(put_off_, nullptr));
}

bool Call::done() { return try_release() || work_.failed(); }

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
  if (work_.failed()) return !on_gpu_;
  // A copy, as Python code lets other threads in, and one of them may release this call.
  const py::object staging = staging_;
  if (on_gpu_ && staging && !read_flag(staging.attr("ready")())) return false;
  release();
  return true;
}

py::object Call::result() {
  if (work_.cancelled()) refuse("the call was cancelled, and has no result");
  const std::optional<Message> message = work_.message();
  if (!message) return py::none();
  if (!decode) return py::int_(message->source);
  if (!result_) {
    py::object data = py::none();
    if (message->data) {
      using Owner = std::shared_ptr<void>;
      const py::capsule owner(new Owner(message->data),
                              [](void* kept) { delete static_cast<Owner*>(kept); });
      data = py::array_t<std::uint8_t>(static_cast<py::ssize_t>(message->bytes),
                                       static_cast<std::uint8_t*>(message->data.get()), owner);
    }
    result_ = decode(status_of(message), data);
  }
  return result_;
}

void Call::release() {
  if (const std::unique_ptr<Fusion> fusion = std::move(fusion_)) fusion->copy_out();
  if (const py::object status = std::move(status_to_fill); status && work_.message()) {
    fill_status(status, *work_.message());
  }
  if (const py::object staging = staging_; staging && on_gpu_) {
    staging.attr("synchronize")();
  } else if (staging && !work_.cancelled()) {
    copy_to_host_outputs(staging);
  }
  // Freeing an array may run Python code too, so the members are emptied first.
  const py::object staging = std::move(staging_);
  const auto arrays = std::move(arrays_);
}

}  // namespace accl::python
