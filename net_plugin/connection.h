#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "base/error.h"
#include "protocol.h"

namespace accl::plugin {

class Connection;
class Peer;
class Worker;

struct Request {
  enum class State : std::uint8_t { kFree, kPending, kDone };

  void finish(std::size_t moved) {
    bytes = moved;
    state.store(State::kDone, std::memory_order_release);
  }

  Connection* connection = nullptr;
  std::span<std::byte> data;
  std::size_t bytes = 0;
  std::atomic<State> state = State::kFree;
};

// One end of a connection. NCCL's thread posts requests and collects them without a lock. All else
// is for the thread that holds the worker's lock, until the connection has ended; then it is all
// NCCL's.
class Connection {
 public:
  Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  virtual ~Connection() = default;

  // Null while too many requests are outstanding.
  Request* post(std::span<std::byte> data);
  // The bytes moved, once the request is done, which frees it. Throws if it never will be.
  std::optional<std::size_t> collect(Request& request);
  bool ended() const { return ended_.load(std::memory_order_acquire); }
  // Throws what ended the connection, if anything has.
  void check() const;
  // Whether a pending request has its buffer in this memory.
  bool uses(std::span<const std::byte> memory) const;

  void attach(Peer& peer, std::uint64_t number);
  Peer* peer() const { return peer_; }
  std::uint64_t number() const { return number_; }
  // The other end's number, once it has answered.
  std::optional<std::uint64_t> far_number() const { return far_number_; }
  // What keeps the connection from going on, though its peer is well.
  const std::optional<Error>& fault() const { return fault_; }
  // After this, the link does not touch the connection's buffers.
  void end(const Error& cause);

  // Acts on requests that have been posted. Returns whether there was anything to do.
  virtual bool advance() = 0;
  virtual void on_note(const Frame& frame, std::span<const std::byte> payload) = 0;
  // The size of the large messages that are under way.
  virtual std::size_t bulk_bytes() const = 0;

  // Keeps the worker in service, from when NCCL is given the connection.
  std::shared_ptr<Worker> worker;

 protected:
  std::uint64_t posted() const { return posted_.load(); }
  Request& request(std::uint64_t sequence) { return requests_[sequence % requests_.size()]; }
  // Sends a note to the other end, unless the connection has ended.
  void send_note(Frame frame, std::span<const std::byte> payload = {});
  virtual void release_buffers() = 0;

  std::optional<std::uint64_t> far_number_;
  std::optional<Error> fault_;

 private:
  std::array<Request, abi::kRequestsPerComm> requests_;
  std::atomic<std::uint64_t> posted_ = 0;
  Peer* peer_ = nullptr;
  std::uint64_t number_ = 0;
  std::atomic<bool> ended_ = false;
};

[[noreturn]] void fail_protocol(const char* what);

}  // namespace accl::plugin
