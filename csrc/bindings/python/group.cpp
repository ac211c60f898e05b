#include "group.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace accl::python {

Group::Group(Communicator communicator)
    : communicator_(std::move(communicator)),
      rank_(communicator_.rank()),
      size_(communicator_.size()),
      name_(communicator_.name()),
      global_ranks_(communicator_.global_ranks().begin(), communicator_.global_ranks().end()) {
  for (int rank = 0; rank < size_; ++rank) {
    hosts_.push_back(communicator_.host_of(rank));
    spans_hosts_ |= hosts_.back() != hosts_.front();
  }
}

Group::~Group() {
  const py::error_scope exception_in_flight;
  try {
    close({.occasion = CloseOptions::Occasion::kDestructor});
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("closing an accl.Communicator");
  } catch (const std::exception& error) {
    py::set_error(PyExc_RuntimeError, error.what());
    PyErr_WriteUnraisable(nullptr);
  }
}

void Group::reject(std::optional<Collective> collective) {
  const std::string reason = current_reason();
  if (collective) {
    use([&](Communicator& communicator) { communicator.reject(*collective, reason); });
  }
  refuse(reason);
}

std::string Group::describe(std::optional<Collective> collective, const Call& call) {
  // A scan is none of the core's collectives, and names itself.
  if (!collective || call.must_block) return call.terms;
  return std::string(name_of(*collective)) + " " + call.terms;
}

py::object Group::follow(Call&& call, Work&& work, bool async) {
  if (!async && !call.on_gpu()) {
    call.started(std::move(work));
    call.wait();
    call.raise_put_off();
    forget_finished();
    return call.result();
  }
  const auto shared = std::make_shared<Call>(std::move(call));
  try {
    const py::object captured = shared->started(std::move(work));
    if (!captured.is_none()) captured_.append(captured);
    forget_finished();  // It runs Python code, which Ctrl-C may end.
  } catch (...) {
    pending_.push_back(shared);  // The core is using the arrays regardless.
    throw;
  }
  pending_.push_back(shared);
  if (!async && shared->has_unknown_stream()) shared->wait();
  shared->raise_put_off();
  return async ? py::cast(shared) : py::none();
}

// Calls mostly finish in order. Looking past one that has not is left until the list has doubled,
// so that a call costs the same however many are pending.
void Group::forget_finished() {
  constexpr std::size_t kShortList = 8;
  while (!pending_.empty()) {
    const std::shared_ptr<Call> oldest = pending_.front();
    if (!oldest->try_release()) break;
    if (!pending_.empty() && pending_.front() == oldest) pending_.pop_front();
  }
  sweep_at_ = std::min(sweep_at_, 2 * pending_.size());
  if (pending_.size() > std::max(sweep_at_, kShortList)) forget_all_finished();
}

void Group::forget_all_finished() {
  // try_release() may let other threads in, so it runs on a copy of the list.
  std::unordered_set<std::shared_ptr<Call>> finished;
  for (const auto& call : Calls(pending_)) {
    if (call->try_release()) finished.insert(call);
  }
  std::erase_if(pending_, [&](const auto& call) { return finished.contains(call); });
  sweep_at_ = 2 * pending_.size();
}

void Group::synchronize() {
  const Calls made = pending_;
  use([](Communicator& communicator) { communicator.synchronize(); });
  for (const auto& call : made) call->wait();
  forget_all_finished();
}

void Group::abort(const std::string& reason) {
  // Not use(): this must also end a close() that another thread is blocked in.
  without_gil([&] { communicator_.abort(reason); });
}

void Group::close(const CloseOptions& options) {
  closed_ = true;
  if (process_ != getpid()) return;  // A forked child's copy of the group is not its to leave.
  if (users_ > 0) {
    // Another thread's call may never end. The abort ends it, and the destructor does the rest.
    abort("closed during a call");
    return;
  }
  if (std::exchange(left_, true)) return;
  std::exception_ptr unseen;
  try {
    without_gil([&] { communicator_.close(options); });
  } catch (const Error&) {
    unseen = std::current_exception();
  }
  forget_all_finished();
  const Calls failed = std::exchange(pending_, {});
  captured_ = py::list();
  if (unseen) std::rethrow_exception(unseen);
}

}  // namespace accl::python
