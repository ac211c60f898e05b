#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <utility>

#include "base/fd.h"
#include "base/numbers.h"

namespace accl::transport {

// Lets one thread sleep until a socket has news or someone wakes it.
class Poller {
 public:
  Poller();

  // Raises the flags of sockets that have become ready. Returns whether anything happened.
  bool poll(Clock::duration limit);

  // An eventfd. Any thread, or any process that it is passed to, may wake the poller through it.
  const Fd& waker() const { return waker_; }

  // For sources that raise an event only if asked to, which is too costly while polling. Each is
  // called before the poller would sleep, and returns whether it has news that makes that needless.
  using Hooks = std::list<std::function<bool()>>;
  Hooks before_sleep;

 private:
  friend class Socket;

  Fd epoll_;
  Fd waker_;
};

void wake(const Fd& waker);

// The part of an encrypted record that has come, by its place in the stream.
struct PartialRecord {
  std::uint64_t start = 0;
  std::uint64_t size = 0;
};

// Encrypts a stream. Its methods are as Socket's.
class Cipher {
 public:
  virtual ~Cipher() = default;

  virtual ssize_t send(std::span<const iovec> parts) = 0;
  virtual ssize_t receive(std::span<const iovec> parts) = 0;
  virtual std::size_t held() const = 0;
  virtual PartialRecord partial_record() const = 0;
};

// A non-blocking socket that a poller watches. The poller raises the flags; whoever finds that a
// call would block lowers them.
class Socket {
 public:
  Socket(Poller& poller, Fd fd);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  int fd() const { return fd_.get(); }

  // As sendmsg and readv. Any thread may call them, one at a time, while another polls: they leave
  // the flags alone. A short read means that nothing more has arrived.
  ssize_t send(std::span<const iovec> parts);
  ssize_t receive(std::span<const iovec> parts);
  // Bytes that send() has taken and the kernel has not. Sending no parts passes them on.
  std::size_t held() const { return cipher_ ? cipher_->held() : 0; }
  // Empty unless the last receive() stopped for want of a record's rest.
  PartialRecord partial_record() const {
    return cipher_ ? cipher_->partial_record() : PartialRecord();
  }
  // From here on, bytes that were altered on their way make receive() fail with EBADMSG.
  void encrypt(std::unique_ptr<Cipher> cipher) { cipher_ = std::move(cipher); }
  bool is_encrypted() const { return cipher_ != nullptr; }

  bool readable = false;
  bool writable = false;
  bool hung_up = false;  // No further event will come, so a short read does not mean "drained".

 private:
  Poller& poller_;
  Fd fd_;
  std::unique_ptr<Cipher> cipher_;
};

}  // namespace accl::transport
