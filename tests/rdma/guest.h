#pragma once

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

#include "base/fd.h"
#include "conformance.h"
#include "spy.h"
#include "transport/rdma/verbs.h"

// What the tests know of the guest that tools/rdma-vm boots: a soft device on the interface net0.
namespace accl::test {

inline bool is_iwarp() { return std::filesystem::exists("/sys/class/infiniband/siw0"); }
inline std::string driver() { return is_iwarp() ? "siw" : "rxe"; }
inline std::string device() { return driver() + "0"; }

// The tests do not link libibverbs either, so that they can run without it.
template <typename Function>
Function* verbs_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name));
}

inline void shell(const std::string& command) {
  REQUIRE(std::system(command.c_str()) == 0);  // NOLINT(*-command-processor): fixed commands.
}

// Changes the guest until it is destroyed.
class Change {
 public:
  Change(const std::string& command, std::string undo) : undo_(std::move(undo)) { shell(command); }
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;
  ~Change() { shell(undo_); }

 private:
  std::string undo_;
};

// Gives a variable a value until it is destroyed, and then the one it had.
template <typename T>
class Override {
 public:
  Override(T& variable, T value) : variable_(variable), old_(std::exchange(variable, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = old_; }

 private:
  T& variable_;
  T old_;
};

// The same for the environment.
class Setting {
 public:
  Setting(const char* name, const std::string& value) : name_(name) {
    if (const char* old = getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

// Collects standard error while it lives.
class Log {
 public:
  Log() { dup2(file_.get(), STDERR_FILENO); }
  Log(const Log&) = delete;
  Log& operator=(const Log&) = delete;
  ~Log() { dup2(saved_.get(), STDERR_FILENO); }

  std::string text() const {
    std::string all(64 * kKiB, 0);
    all.resize(std::max<ssize_t>(0, pread(file_.get(), all.data(), all.size(), 0)));
    return all;
  }

 private:
  Fd saved_ = Fd::open("save standard error", [] { return dup(STDERR_FILENO); });
  Fd file_ = Fd::open("make a log", [] { return memfd_create("log", 0); });
};

inline void break_pair(ibv_qp* pair) {
  ibv_qp_attr state{.qp_state = IBV_QPS_ERR, .path_mtu = IBV_MTU_256};
  REQUIRE(transport::rdma::verbs().modify_qp(pair, &state, IBV_QP_STATE) == 0);
}

// Two ranks that must use RDMA, with the connections from a to b made.
class WarmPair : public Cluster {
 public:
  WarmPair() {
    deliver(a, b, {40 * kKiB});
    // A queue pair for notes and two data QPs, at each end.
    turn_until([] { return spy().pairs.size() == 6; });
    turn_for(std::chrono::milliseconds(50));
    spy().reset_counts();
  }

  static void break_data_qps() {
    std::for_each(spy().pairs.begin() + 2, spy().pairs.end(), break_pair);
  }

  Setting only_rdma{"ACCL_TRANSPORT", "rdma"};
  Node& a = add();
  Node& b = add();
};

}  // namespace accl::test
