#include "peer_process.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace accl::plugin::test {
namespace {

void write_handle(int channel, const Handle& handle) {
  if (::send(channel, handle.data(), handle.size(), MSG_NOSIGNAL) < 0) {
    throw std::runtime_error("the other process has gone");
  }
}

Handle read_handle(int channel) {
  Handle handle{};
  if (recv(channel, handle.data(), handle.size(), 0) <= 0) {
    throw std::runtime_error("the other process has gone");
  }
  return handle;
}

}  // namespace

PeerProcess::PeerProcess() {
  std::array<int, 2> ends{};
  socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
  channel_ = ends[0];
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  std::string program = "/proc/self/exe";
  std::string flag = "--peer";
  const std::array<char*, 3> arguments{program.data(), flag.data(), nullptr};
  const int error =
      posix_spawn(&pid, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  if (error != 0) throw std::runtime_error("cannot start another process");
  handle = read_handle(channel_);
}

PeerProcess::~PeerProcess() {
  if (!has_ended_) signal(SIGKILL);
  ::close(channel_);
}

Nccl::Connection PeerProcess::join(Nccl& nccl) {
  Handle own{};
  void* listener = nccl.listen(own);
  write_handle(channel_, own);
  const Nccl::Connection made = nccl.join(handle, listener);
  read_handle(channel_);
  return made;
}

void PeerProcess::exit_unannounced() {
  write_handle(channel_, {});
  waitpid(pid, nullptr, 0);
  has_ended_ = true;
}

void PeerProcess::signal(int number) {
  kill(pid, number);
  if (number != SIGCONT) waitpid(pid, nullptr, WUNTRACED);
  has_ended_ = number == SIGKILL;
}

int act_as_peer() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Nccl nccl;
  Handle handle{};
  void* listener = nccl.listen(handle);
  write_handle(STDIN_FILENO, handle);
  handle = read_handle(STDIN_FILENO);
  const Nccl::Connection connection = nccl.join(handle, listener);
  write_handle(STDIN_FILENO, {});

  read_handle(STDIN_FILENO);
  for (std::size_t i = 0; i < PeerProcess::kLastWords.size(); ++i) {
    Bytes data = pattern(PeerProcess::kLastWords[i], i);
    nccl.wait(nccl.send(connection.sender, data));
  }
  _exit(0);
}

}  // namespace accl::plugin::test
