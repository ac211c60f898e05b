// The CPU time that a gigabyte costs over loopback TCP: plain sends, zero-copy sends and io_uring.
//
//     c++ -std=c++20 -O2 benchmarks/socket_sends.cpp -o socket_sends && ./socket_sends
//
// One thread sends a piece on each of four connections and reads them back, as a rank's engine
// does. Linux copies a zero-copy send that ends on the same machine, and the output says if it did.

#include <linux/io_uring.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <functional>
#include <vector>

// It needs <ctime> first.
#include <linux/errqueue.h>

namespace {

constexpr unsigned kConnections = 4;
constexpr std::size_t kPiece = 512 << 10;
constexpr std::size_t kBuffer = 64 << 20;

void check(bool is_well, const char* what) {
  if (is_well) return;
  std::perror(what);
  std::quick_exit(1);
}

struct Connection {
  int sender = socket(AF_INET, SOCK_STREAM, 0);
  int receiver = -1;
  std::size_t sent = 0;
  std::size_t received = 0;

  Connection() {
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    check(bind(listener, generic, size) == 0 && listen(listener, 1) == 0, "listen");
    check(getsockname(listener, generic, &size) == 0 && connect(sender, generic, size) == 0,
          "call");
    receiver = accept(listener, nullptr, nullptr);
    close(listener);
    const int on = 1;
    check(setsockopt(sender, SOL_SOCKET, SO_ZEROCOPY, &on, sizeof on) == 0, "SO_ZEROCOPY");
  }
};

using Connections = std::array<Connection, kConnections>;
using Send = std::function<void(Connections&, const char* data)>;

class Ring {
 public:
  Ring() : fd_(static_cast<int>(syscall(SYS_io_uring_setup, kConnections, &layout_))) {
    check(fd_ >= 0, "io_uring_setup");
    rings_ = static_cast<char*>(map(IORING_OFF_SQ_RING, layout_.cq_off.cqes + 4096));
    entries_ = static_cast<io_uring_sqe*>(map(IORING_OFF_SQES, kConnections * sizeof *entries_));
  }

  // One system call for all connections.
  void operator()(Connections& connections, const char* data) {
    for (unsigned index = 0; index < kConnections; ++index) {
      io_uring_sqe& entry = entries_[index] = {};
      entry.opcode = IORING_OP_SEND;
      entry.fd = connections[index].sender;
      entry.addr = reinterpret_cast<std::uintptr_t>(data + (index * kPiece));
      entry.len = kPiece;
      entry.msg_flags = MSG_DONTWAIT;
      entry.user_data = index;
      word(layout_.sq_off.array + (4 * index)) = index;
    }
    word(layout_.sq_off.tail) += kConnections;
    check(syscall(SYS_io_uring_enter, fd_, kConnections, kConnections, IORING_ENTER_GETEVENTS,
                  nullptr, 0) == kConnections,
          "io_uring_enter");
    const auto* results = reinterpret_cast<const io_uring_cqe*>(rings_ + layout_.cq_off.cqes);
    for (unsigned index = 0; index < kConnections; ++index) {
      const io_uring_cqe& result = results[word(layout_.cq_off.head)++ % layout_.cq_entries];
      connections[result.user_data].sent += std::max(result.res, 0);
    }
  }

 private:
  void* map(off_t part, std::size_t bytes) const {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, part);
    check(memory != MAP_FAILED, "mmap");
    return memory;
  }
  std::atomic_ref<unsigned> word(unsigned offset) const {
    return std::atomic_ref(*reinterpret_cast<unsigned*>(rings_ + offset));
  }

  io_uring_params layout_{};
  int fd_;
  char* rings_;
  io_uring_sqe* entries_;
};

bool was_copied = false;

void send_each(Connections& connections, const char* data, int flags) {
  for (Connection& connection : connections) {
    connection.sent += std::max<ssize_t>(send(connection.sender, data, kPiece, flags), 0);
    data += kPiece;
    if ((flags & MSG_ZEROCOPY) == 0) continue;
    alignas(cmsghdr) std::array<char, 128> control{};
    msghdr notice{};
    notice.msg_control = control.data();
    notice.msg_controllen = control.size();
    if (recvmsg(connection.sender, &notice, MSG_ERRQUEUE | MSG_DONTWAIT) < 0) continue;
    const auto* error = reinterpret_cast<const sock_extended_err*>(&control[CMSG_LEN(0)]);
    was_copied |= error->ee_code == SO_EE_CODE_ZEROCOPY_COPIED;
  }
}

double seconds_a_gigabyte(Connections& connections, const Send& send_all) {
  static std::vector<char> from(kBuffer, 1);
  static std::vector<char> to(kBuffer, 0);
  const std::clock_t start = std::clock();
  std::size_t moved = 0;
  for (std::size_t at = 0; moved < 4 * kBuffer; at = (at + (kConnections * kPiece)) % kBuffer) {
    send_all(connections, &from[at]);
    for (unsigned index = 0; index < kConnections; ++index) {
      Connection& one = connections[index];
      while (one.received < one.sent) {
        const ssize_t count = recv(one.receiver, &to[at + (index * kPiece)], kPiece, 0);
        check(count > 0, "recv");
        one.received += count;
        moved += count;
      }
    }
  }
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / static_cast<double>(moved) *
         1e9;
}

}  // namespace

int main() {
  constexpr int kRounds = 9;
  Connections connections;
  const std::array<std::pair<const char*, Send>, 3> ways{{
      {"send", [](Connections& all, const char* data) { send_each(all, data, MSG_DONTWAIT); }},
      {"MSG_ZEROCOPY", [](Connections& all,
                          const char* data) { send_each(all, data, MSG_DONTWAIT | MSG_ZEROCOPY); }},
      {"io_uring", Ring()},
  }};
  std::array<std::array<double, kRounds>, ways.size()> times{};
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t way = 0; way < ways.size(); ++way) {
      times[way][round] = seconds_a_gigabyte(connections, ways[way].second);
    }
  }
  for (std::size_t way = 0; way < ways.size(); ++way) {
    std::ranges::sort(times[way]);
    std::printf("%-13s %.3f s a GB, %.2f of send's\n", ways[way].first, times[way][kRounds / 2],
                times[way][kRounds / 2] / times[0][kRounds / 2]);
  }
  if (was_copied) std::puts("The kernel copied the zero-copy sends.");
}
