#pragma once

#include <pybind11/pybind11.h>

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "accl/communicator.h"
#include "arguments.h"
#include "call.h"
#include "gil.h"

namespace accl::python {

// The keywords that every call takes.
struct Keywords {
  py::handle async_op;
  py::handle stream;
  py::handle timeout;
};

// A Communicator, and the calls whose arrays it may still be using. The GIL guards its members.
class Group {
 public:
  explicit Group(Communicator communicator);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  std::span<const int> global_ranks() const { return global_ranks_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::string& name() const { return name_; }
  // For each rank.
  const std::vector<int>& hosts() const { return hosts_; }
  bool spans_hosts() const { return spans_hosts_; }
  bool closed() const { return closed_; }

  // Makes one call. `prepare(Call&)` reads the arguments under the GIL, and returns a function of
  // (Communicator&, const CallOptions&) that runs without it. Returns a Work if the call was
  // async, and otherwise Call::result.
  template <typename Prepare>
  py::object run(std::optional<Collective> collective, const Keywords& keywords, Prepare prepare) {
    Call call(keywords.stream);
    CallOptions options;
    std::optional<decltype(prepare(call))> start;
    try {
      options.async = read_flag(keywords.async_op);
      options.timeout = read_timeout(keywords.timeout);
      start.emplace(prepare(call));
      if (options.async && call.must_block) refuse("this call takes no async_op");
      options.stream = call.cuda_stream();
    } catch (...) {
      reject(collective);
    }
    Work work;
    use([&](Communicator& communicator) {
      if (!call.terms.empty()) communicator.agree(describe(collective, call), options);
      work = (*start)(communicator, options);
    });
    return follow(std::move(call), std::move(work), options.async);
  }

  // Runs `action(Communicator&)` without the GIL.
  template <typename Action>
  void use(Action action) {
    if (closed_) refuse("the communicator \"" + name_ + "\" is closed");
    const User user(users_);
    without_gil([&] { action(communicator_); });
  }

  // Throws the exception being handled as kInvalidArgument, after telling the other ranks.
  [[noreturn]] void reject(std::optional<Collective> collective);

  void synchronize();
  void abort(const std::string& reason);
  void close(const CloseOptions& options);

 private:
  struct User {
    explicit User(int& count) : count(++count) {}
    ~User() { --count; }
    int& count;
  };
  using Calls = std::deque<std::shared_ptr<Call>>;

  static std::string describe(std::optional<Collective> collective, const Call& call);
  py::object follow(Call&& call, Work&& work, bool async);
  void forget_finished();
  void forget_all_finished();

  Communicator communicator_;
  int rank_;
  int size_;
  std::string name_;
  std::vector<int> global_ranks_;
  std::vector<int> hosts_;
  bool spans_hosts_ = false;
  int process_ = getpid();
  bool closed_ = false;  // New calls are refused.
  bool left_ = false;    // communicator_ has been closed too.
  int users_ = 0;        // Threads that are inside communicator_.
  Calls pending_;
  std::size_t sweep_at_ = 0;
  py::list captured_;  // Contiguous stand-ins that CUDA graphs use at every replay.
};

}  // namespace accl::python
