#include "transport/socket/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace accl::transport {
namespace {

constexpr std::size_t kMostFds = 3;

struct alignas(cmsghdr) FdSpace {
  std::array<char, CMSG_SPACE(kMostFds * sizeof(int))> bytes{};
};

// Opens a socket and binds or connects it to `name`.
Fd open_named(std::uint64_t name, Framing framing, int (*attach)(int, const sockaddr*, socklen_t)) {
  const int type = framing == Framing::kStream ? SOCK_STREAM : SOCK_SEQPACKET;
  Fd fd = Fd::open("create a Unix socket",
                   [&] { return socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  const std::string text = concat("accl-", std::hex, name);
  sockaddr_un address{.sun_family = AF_UNIX};
  std::ranges::copy(text, &address.sun_path[1]);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  if (attach(fd.get(), reinterpret_cast<const sockaddr*>(&address), size) != 0) return {};
  return fd;
}

bool is_own_users(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Fd listen_locally(std::uint64_t name, Framing framing) {
  Fd fd = open_named(name, framing, bind);
  if (!fd && errno == EADDRINUSE) return {};
  if (!fd || listen(fd.get(), SOMAXCONN) != 0) fail_errno("listen on a Unix socket");
  return fd;
}

Fd connect_locally(std::uint64_t name, Framing framing) {
  Fd fd = open_named(name, framing, connect);
  if (!fd || is_own_users(fd)) return fd;
  errno = EACCES;
  return {};
}

Fd accept_next(int listener) {
  for (;;) {
    sockaddr_storage caller{};
    socklen_t size = sizeof caller;
    Fd fd = Fd::try_open([&] {
      return accept4(listener, reinterpret_cast<sockaddr*>(&caller), &size,
                     SOCK_NONBLOCK | SOCK_CLOEXEC);
    });
    if (fd && caller.ss_family == AF_UNIX && !is_own_users(fd)) continue;
    const int number = errno;
    if (fd || number == EAGAIN) return fd;
    if (number == ECONNABORTED || number == EINTR) continue;
    // The kernel looks for a free descriptor before it looks for a caller.
    if (pollfd waiting{.fd = listener, .events = POLLIN}; poll(&waiting, 1, 0) == 0) return {};
    fail_errno("accept a connection", number);
  }
}

bool send_packet(int socket, std::span<const std::byte> bytes, std::span<const int> fds) {
  require(fds.size() <= kMostFds, "a packet carries a few descriptors");
  iovec body{const_cast<std::byte*>(bytes.data()), bytes.size()};
  FdSpace space;
  msghdr message{.msg_iov = &body,
                 .msg_iovlen = 1,
                 .msg_control = space.bytes.data(),
                 .msg_controllen = CMSG_SPACE(fds.size_bytes())};
  cmsghdr* control = CMSG_FIRSTHDR(&message);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(fds.size_bytes());
  std::ranges::copy(std::as_bytes(fds), reinterpret_cast<std::byte*>(CMSG_DATA(control)));
  if (fds.empty()) message.msg_controllen = 0;
  return sendmsg(socket, &message, MSG_NOSIGNAL) >= 0;
}

std::optional<Packet> receive_packet(int socket, std::span<std::byte> bytes) {
  iovec body{bytes.data(), bytes.size()};
  FdSpace space;
  msghdr message{.msg_iov = &body,
                 .msg_iovlen = 1,
                 .msg_control = space.bytes.data(),
                 .msg_controllen = space.bytes.size()};
  const ssize_t size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  if (size < 0 && errno == EAGAIN) return {};
  if (size <= 0) return Packet{};

  Packet packet{.size = static_cast<std::size_t>(size),
                .lost_fds = (message.msg_flags & MSG_CTRUNC) != 0};
  const cmsghdr* control = CMSG_FIRSTHDR(&message);
  if (control != nullptr && control->cmsg_level == SOL_SOCKET && control->cmsg_type == SCM_RIGHTS) {
    std::vector<int> numbers((control->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(control), numbers.size() * sizeof(int));
    for (const int number : numbers) packet.fds.push_back(Fd::try_open([&] { return number; }));
  }
  return packet;
}

}  // namespace accl::transport
