#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "switchboard.h"

namespace accl::plugin {

// A switchboard, and the turns that threads take at it.
//
// NCCL's own threads move small messages from within their calls, since waking another thread would
// take longer than the message. Large ones go to the station's worker, because one thread cannot
// copy as fast as a NIC sends. The worker also looks in now and then, to answer peers.
class Station {
 public:
  // Runs `task` in the next turn. That waits for one pass of the worker, never for the network.
  void run(const std::function<void(Switchboard&)>& task);

  // These never wait. They do what can be done, unless another thread is already at it.
  void help();
  void help(const Lane& lane);
  void on_send(const Lane& lane, std::size_t bytes);
  void on_receive();

  // The worker's side. A shift lasts while large messages are under way, and is followed by a rest.
  void work_a_shift();
  void rest(bool briefly);
  void call_worker();

 private:
  std::unique_lock<std::mutex> try_turn();
  void advance(const Lane& lane);
  void wake_if_asleep();
  bool sleep(Clock::duration limit);

  transport::Poller poller_;
  Switchboard switchboard_{poller_};

  std::mutex turn_;
  std::atomic<int> queued_ = 0;         // Threads in run() that wait for the turn.
  std::atomic<bool> on_shift_ = false;  // Or called to one.
  std::atomic<bool> asleep_ = false;    // In the poller, with the turn.
  bool attended_ = false;               // By NCCL's threads, since the worker last looked in.
  bool returns_soon_ = false;  // The worker, as a peer may be in the middle of a handshake.

  std::mutex rest_mutex_;
  std::condition_variable called_;
};

}  // namespace accl::plugin
