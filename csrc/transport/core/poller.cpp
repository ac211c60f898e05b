#include "transport/core/poller.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <span>

#include "base/error.h"

namespace accl::transport {

Poller::Poller()
    : epoll_(Fd::open("create an epoll set", [] { return epoll_create1(EPOLL_CLOEXEC); })),
      waker_(Fd::open("create an eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {
  // Edge-triggered, so each write is an event and the count never needs reading.
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.ptr = nullptr}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, waker_.get(), &event) != 0) {
    fail_errno("watch an eventfd");
  }
}

bool Poller::poll(Clock::duration limit) {
  using std::chrono::milliseconds;
  bool has_news = false;
  if (limit > Clock::duration::zero()) {
    for (const std::function<bool()>& hook : before_sleep) has_news |= hook();
  }
  if (has_news) limit = {};
  if (limit > Clock::duration::zero() && limit < milliseconds(1)) {
    // epoll_wait counts in whole milliseconds.
    pollfd any{.fd = epoll_.get(), .events = POLLIN};
    const timespec pause{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(limit).count()};
    if (ppoll(&any, 1, &pause, nullptr) <= 0) return false;
  }
  const auto whole = std::max<long>(0, std::chrono::floor<milliseconds>(limit).count());
  std::array<epoll_event, 128> events;  // NOLINT(*-member-init): filled by the kernel.
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(whole));
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    auto* socket = static_cast<Socket*>(event.data.ptr);
    if (socket == nullptr) continue;
    const bool ended = (event.events & (EPOLLERR | EPOLLHUP | EPOLLRDHUP)) != 0;
    socket->hung_up |= ended;
    socket->readable |= ended || (event.events & EPOLLIN) != 0;
    socket->writable |= ended || (event.events & EPOLLOUT) != 0;
  }
  return count > 0 || has_news;
}

void wake(const Fd& waker) { eventfd_write(waker.get(), 1); }

Socket::Socket(Poller& poller, Fd fd) : poller_(poller), fd_(std::move(fd)) {
  epoll_event event{.events = EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, .data = {.ptr = this}};
  if (epoll_ctl(poller_.epoll_.get(), EPOLL_CTL_ADD, fd_.get(), &event) != 0) {
    fail_errno("watch a socket");
  }
}

// Closing is not enough: a child that is between fork and exec still holds the socket open.
Socket::~Socket() { epoll_ctl(poller_.epoll_.get(), EPOLL_CTL_DEL, fd_.get(), nullptr); }

ssize_t Socket::send(std::span<const iovec> parts) {
  if (cipher_) return cipher_->send(parts);
  const msghdr message{.msg_iov = const_cast<iovec*>(parts.data()), .msg_iovlen = parts.size()};
  return sendmsg(fd(), &message, MSG_NOSIGNAL);
}

ssize_t Socket::receive(std::span<const iovec> parts) {
  if (cipher_) return cipher_->receive(parts);
  return readv(fd(), parts.data(), static_cast<int>(parts.size()));
}

}  // namespace accl::transport
