// accl.Work, and the waits for several.

#include <chrono>
#include <memory>
#include <vector>

#include "arguments.h"
#include "bind.h"
#include "call.h"
#include "gil.h"

namespace accl::python {
namespace {

using std::chrono::milliseconds;

bool collect(Call& call, std::optional<milliseconds> limit) {
  try {
    const bool has_ended = call.wait(limit);
    call.is_collected |= has_ended;
    return has_ended;
  } catch (const Error&) {
    call.is_collected = true;
    throw;
  }
}

// Null for an entry that is None.
std::vector<std::shared_ptr<Call>> read_works(py::handle works) {
  if (!py::isinstance<py::iterable>(works)) refuse("works must be a list of accl.Work");
  std::vector<std::shared_ptr<Call>> calls;
  for (const py::handle work : works) {
    if (!work.is_none() && !py::isinstance<Call>(work)) {
      refuse("works holds " + std::string(py::repr(work)) + ", which is not an accl.Work");
    }
    calls.push_back(work.is_none() ? nullptr : work.cast<std::shared_ptr<Call>>());
  }
  return calls;
}

bool wait_all(py::handle works, py::handle timeout) {
  using Clock = std::chrono::steady_clock;
  std::optional<milliseconds> left = read_limit(timeout);
  const Clock::time_point deadline = Clock::now() + left.value_or(milliseconds(0));
  for (const std::shared_ptr<Call>& call : read_works(works)) {
    if (left) left = std::max(std::chrono::ceil<milliseconds>(deadline - Clock::now()), {});
    if (call && !collect(*call, left)) return false;
  }
  return true;
}

py::object wait_any(py::handle works, py::handle timeout) {
  const std::optional<milliseconds> limit = read_limit(timeout);
  const std::vector<std::shared_ptr<Call>> calls = read_works(works);
  std::vector<Work> open;
  std::vector<std::size_t> places;
  for (std::size_t place = 0; place < calls.size(); ++place) {
    if (!calls[place] || calls[place]->is_collected) continue;
    open.push_back(calls[place]->work());
    places.push_back(place);
  }
  std::optional<std::size_t> first;
  without_gil([&] { first = Work::wait_any(open, limit); });
  if (!first) return py::none();
  collect(*calls[places[*first]], {});
  return py::int_(places[*first]);
}

bool cancel(Call& call) {
  bool is_cancelled = false;
  without_gil([&] { is_cancelled = call.work().cancel(); });
  if (is_cancelled) call.wait();
  return is_cancelled;
}

}  // namespace

void bind_work(py::module_& module) {
  const auto timeout = py::arg("timeout") = py::none();
  py::class_<Call, std::shared_ptr<Call>>(module, "Work", "A call that may still be running.")
      .def("done", &Call::done, "Whether the call has ended, in success or in failure.")
      .def(
          "wait", [](Call& call, py::handle limit) { return collect(call, read_limit(limit)); },
          timeout,
          "Blocks until the call ends, and raises its error. Returns False if it is still running "
          "after `timeout` seconds, which may be 0.")
      .def(
          "result",
          [](Call& call) {
            collect(call, {});
            return call.result();
          },
          "Waits, and returns what the call would have without async_op.")
      .def("cancel", cancel,
           "Ends a host receive or a probe that no message has matched. Returns False for any "
           "other call, which goes on.")
      .def_property_readonly("cancelled", [](const Call& call) { return call.work().cancelled(); })
      .def_property_readonly(
          "source",
          [](const Call& call) {
            const int source = call.work().source();
            return source < 0 ? py::object(py::none()) : py::int_(source);
          },
          "The rank whose message a finished host receive took.")
      .def_property_readonly(
          "status", [](const Call& call) { return status_of(call.work().message()); },
          "The Status of that message.");
  module.def("wait_all", wait_all, py::arg("works"), timeout,
             "Waits for each call. Returns False if one is still running after `timeout` seconds.");
  module.def("wait_any", wait_any, py::arg("works"), timeout,
             "Waits for one of the calls that no wait has returned yet, and returns its index. "
             "Returns None after `timeout` seconds, or if there is no such call.");
}

}  // namespace accl::python
