#pragma once

#include <array>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "abi/v12.h"
#include "pattern.h"

// NCCL's side of the ABI.
namespace accl::plugin::test {

using abi::Result;
using Handle = std::array<std::byte, abi::kHandleBytes>;

inline constexpr std::array kVersions{8, 9, 10, 11, 12};

// A call's result other than success. what() is the warning that the plugin logged with it.
struct Failure : std::runtime_error {
  explicit Failure(Result code);
  Result result;
};

// The last that the plugin logged on this thread, which is then forgotten.
std::string take_warning();
void check(Result result);
// Whether `action` fails with this result, and a warning that holds `words`.
bool fails(Result result, const std::string& words, const std::function<void()>& action);
// Polls as NCCL does. Throws if that takes too long.
void poll_until(const std::function<bool()>& done);

void* find_symbol(const std::string& name);

// One communicator's view of the plugin, through one version's table.
class Nccl {
 public:
  struct Connection {
    void* sender = nullptr;
    void* receiver = nullptr;
  };

  explicit Nccl(int version = 12);
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  // Closes what is still open.
  ~Nccl();

  // These throw Failure. Those that the ABI lets answer "not yet" do so with null.
  void* listen(Handle& handle);
  void* connect(Handle& handle);
  void* accept(void* listener);
  void close(void* comm);
  void* send(void* sender, std::span<std::byte> data);
  void* receive(void* receiver, std::span<std::byte> data, bool needs_completion = true);
  bool test(void* request, int* bytes = nullptr);

  // Returns the request's size.
  std::size_t wait(void* request);
  Connection connect_to_self();
  // Connects to one peer while it accepts another, as the ranks of a ring do.
  Connection join(Handle& next, void* listener);

  // The calls themselves, in the newest version's terms.
  struct {
    std::function<Result(int, abi::v12::Properties*)> get_properties;
    std::function<Result(int, void*, void**)> listen, connect;
    std::function<Result(void*, void*, std::size_t, void**)> send;
    std::function<Result(void*, int, void**, std::size_t, void**)> receive;
    abi::v12::Net same{};  // Those that no version has changed.
  } raw;

 private:
  template <typename Net, typename Properties>
  void load(int version);
  void* own(void* comm, Result (*closer)(void*));

  void* context_ = nullptr;
  std::vector<std::pair<void*, Result (*)(void*)>> open_;
};

}  // namespace accl::plugin::test
