#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "connection_manager.h"

namespace accl::plugin {

// A connection manager, and the lock under which threads make progress on it.
//
// NCCL's own threads move small messages from within their calls, since waking another thread would
// take longer than the message. Large ones go to the progress thread, because one thread cannot
// copy as fast as a NIC sends. That thread also polls now and then, to answer peers.
class Worker {
 public:
  // Runs `task` under the lock. That waits for one progress pass, never for the network.
  void run(const std::function<void(ConnectionManager&)>& task);

  // These never wait. They do what can be done, unless another thread is already at it.
  void try_progress();
  void try_progress(const Connection& connection);
  void on_send(const Connection& connection, std::size_t bytes);
  void on_receive();

  // The progress thread's side. It is active while large messages are under way, and then idles.
  void run_while_active();
  void idle(bool briefly);
  void activate();

 private:
  std::unique_lock<std::mutex> try_lock();
  void advance(const Connection& connection);
  void wake_if_asleep();
  bool sleep(Clock::duration limit);

  transport::Poller poller_;
  ConnectionManager manager_{poller_};

  std::mutex mutex_;
  std::atomic<int> queued_ = 0;       // Threads in run() that wait for the lock.
  std::atomic<bool> active_ = false;  // The progress thread, or it has been asked to be.
  std::atomic<bool> asleep_ = false;  // In the poller, with the lock.
  bool attended_ = false;             // By NCCL's threads, since the progress thread's last pass.
  bool returns_soon_ = false;         // As a peer may be in the middle of a handshake.

  std::mutex idle_mutex_;
  std::condition_variable activated_;
};

}  // namespace accl::plugin
