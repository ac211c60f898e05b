#include "runtime/diagnose/dump_signal.h"

#include <atomic>
#include <csignal>
#include <ctime>
#include <string>

#include "accl/info.h"
#include "base/error.h"
#include "base/log.h"

namespace accl::runtime {
namespace {

std::atomic<std::uint32_t> dump_signals;
std::atomic<int> dump_signal;
static_assert(std::atomic<std::uint32_t>::is_always_lock_free, "a signal handler adds to it");

void count_dump_signal(int /*number*/) { ++dump_signals; }

auto handler_of(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return action.sa_handler;
}

}  // namespace

void listen_for_dump_signal() {
  const std::string name = setting("ACCL_DUMP_SIGNAL");
  if (name == "none") return;
  int number = SIGURG;
  if (name == "sigusr1") number = SIGUSR1;
  if (name == "sigusr2") number = SIGUSR2;
  if (name == "sigquit") number = SIGQUIT;
  const auto handler = handler_of(number);
  if (handler == SIG_DFL) {
    struct sigaction action{};
    action.sa_handler = count_dump_signal;
    action.sa_flags = SA_RESTART | SA_ONSTACK;
    sigaction(number, &action, nullptr);
  } else if (handler != count_dump_signal) {
    static std::atomic<bool> told;
    if (told.exchange(true)) return;
    // Only a user who has chosen a signal is counting on it.
    (number == SIGURG ? log_info : log_warning)(
        concat("the program handles or ignores ", name,
               ", so that will not dump the record; ACCL_DUMP_SIGNAL can name another signal"));
    return;
  }
  dump_signal = number;
}

std::uint32_t dump_signals_received() {
  // A signal stays pending if every thread blocks it, or if the one that the kernel picked is stuck
  // in a device driver.
  const int number = dump_signal;
  sigset_t signals;
  if (number != 0 && sigpending(&signals) == 0 && sigismember(&signals, number) == 1 &&
      handler_of(number) == count_dump_signal) {
    sigemptyset(&signals);
    sigaddset(&signals, number);
    const timespec at_once{};
    if (sigtimedwait(&signals, nullptr, &at_once) == number) ++dump_signals;
  }
  return dump_signals;
}

}  // namespace accl::runtime
