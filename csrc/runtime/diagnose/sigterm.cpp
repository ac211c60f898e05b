#include "runtime/diagnose/sigterm.h"

#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <climits>
#include <csignal>
#include <ctime>
#include <memory>
#include <mutex>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/per_process.h"

namespace accl::runtime {

struct LastWords::Slot {
  std::atomic<pid_t> owner;  // A forked child leaves its parent's alone.
  std::atomic<const std::string*> text;
  std::atomic<bool> is_said;
  std::atomic<int> file{-1};
  std::atomic<std::size_t> offset;
  std::atomic<int> readers;  // Handlers that may be using the text or the file.

  void wait_for_readers() const {
    while (readers != 0) sched_yield();
  }
};

namespace {

using SignalAction = struct sigaction;
using SignalHandler = void (*)(int, siginfo_t*, void*);

constexpr std::size_t kMostWrapped = 16;

constinit std::array<LastWords::Slot, 64> last_words_slots{};

// A program's handler may call the one that it replaced, which is ours. So each action that we wrap
// gets a handler of its own, and a chain of them cannot go round in a circle.
std::array<SignalAction, kMostWrapped> wrapped_actions;
std::atomic<std::size_t> wrapped_count;

struct SigtermLock {
  std::mutex mutex;
};

void note_time(int file, std::size_t offset) {
  constexpr std::string_view kStart = R"({"sigterm_ns":)";
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  std::array<char, LastWords::kMostNoteBytes> line{};
  char* end = std::ranges::copy(kStart, line.data()).out;
  end = std::to_chars(end, &line.back() - 1, (now.tv_sec * 1'000'000'000LL) + now.tv_nsec).ptr;
  *end++ = '}';
  *end++ = '\n';
  std::ignore = pwrite(file, line.data(), end - line.data(), static_cast<off_t>(offset));
}

// A pipe that is full, or that nobody reads, must not change how the process ends.
void print_if_possible(const std::string& text) {
  pollfd output{.fd = STDERR_FILENO, .events = POLLOUT};
  if (poll(&output, 1, 0) == 1 && output.revents == POLLOUT) {
    std::ignore = write(STDERR_FILENO, text.data(), text.size());
  }
}

void say_last_words() {
  const int saved = errno;
  const pid_t process = getpid();
  for (LastWords::Slot& slot : last_words_slots) {
    if (slot.owner != process) continue;
    ++slot.readers;
    if (const int file = slot.file; file >= 0) note_time(file, slot.offset);
    const std::string* text = slot.text;
    if (text != nullptr && !slot.is_said.exchange(true)) print_if_possible(*text);
    --slot.readers;
  }
  errno = saved;
}

SignalAction sigterm_action() {
  SignalAction action{};
  sigaction(SIGTERM, nullptr, &action);
  return action;
}

template <std::size_t kIndex>
void on_sigterm(int number, siginfo_t* info, void* context) {
  say_last_words();
  const SignalAction& next = wrapped_actions[kIndex];
  if (next.sa_handler != SIG_DFL) {
    (next.sa_flags & SA_SIGINFO) != 0 ? next.sa_sigaction(number, info, context)
                                      : next.sa_handler(number);
  } else if (sigterm_action().sa_sigaction == on_sigterm<kIndex>) {
    // Otherwise a later handler has called this one, and would not have called the default action.
    sigaction(SIGTERM, &next, nullptr);
    (void)raise(SIGTERM);
  }
}

constexpr auto kSigtermHandlers = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<SignalHandler, kMostWrapped>{on_sigterm<kIndex>...};
}(std::make_index_sequence<kMostWrapped>());

bool are_alike(const SignalAction& one, const SignalAction& other) {
  return one.sa_handler == other.sa_handler && one.sa_flags == other.sa_flags;
}

bool has_anything_to_do() {
  return std::ranges::any_of(last_words_slots, [](const LastWords::Slot& slot) {
    return slot.file >= 0 || slot.text != nullptr;
  });
}

void replace_action(const SignalAction& old, const SignalAction& next) {
  SignalAction replaced{};
  sigaction(SIGTERM, &next, &replaced);
  if (replaced.sa_handler != old.sa_handler) sigaction(SIGTERM, &replaced, nullptr);  // A new one.
}

// Any handler differs from the default action: a program can see it, and it has to wait for a
// thread that can run it.
void unwrap_action() {
  if (wrapped_count == 0) return;
  const std::scoped_lock lock(per_process<SigtermLock>().mutex);
  const SignalAction current = sigterm_action();
  const auto* ours = std::ranges::find(kSigtermHandlers, current.sa_sigaction);
  if (ours == kSigtermHandlers.end()) return;
  replace_action(current, wrapped_actions[ours - kSigtermHandlers.begin()]);
}

}  // namespace

void watch_for_sigterm() {
  if (!has_anything_to_do()) return unwrap_action();
  const auto needs_wrapping = [](const SignalAction& action) {
    return action.sa_handler != SIG_IGN &&
           std::ranges::count(kSigtermHandlers, action.sa_sigaction) == 0;
  };
  if (!needs_wrapping(sigterm_action())) return;
  const std::scoped_lock lock(per_process<SigtermLock>().mutex);
  const SignalAction theirs = sigterm_action();
  if (!needs_wrapping(theirs)) return;
  std::size_t index = 0;
  while (index < wrapped_count && !are_alike(wrapped_actions[index], theirs)) ++index;
  if (index == kMostWrapped) return;
  if (index == wrapped_count) wrapped_actions[wrapped_count++] = theirs;

  SignalAction ours = theirs;
  ours.sa_sigaction = kSigtermHandlers[index];
  ours.sa_flags |= SA_SIGINFO;
  // The first process of a container outlives the default action, and must notice nothing.
  if (theirs.sa_handler == SIG_DFL) ours.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  replace_action(theirs, ours);
}

LastWords::LastWords() {
  for (Slot& slot : last_words_slots) {
    if (pid_t nobody = 0; slot.owner.compare_exchange_strong(nobody, getpid())) {
      slot_ = &slot;
      return;
    }
  }
}

LastWords::~LastWords() {
  if (slot_ == nullptr) return;
  slot_->file = -1;
  set_text({});
  slot_->wait_for_readers();
  slot_->owner = 0;
}

void LastWords::set_text(std::string text) {
  if (slot_ == nullptr || (text.empty() && slot_->text == nullptr)) return;
  // That much fits in a pipe that has any room.
  if (text.size() > PIPE_BUF) text.replace(PIPE_BUF - 1, std::string::npos, "\n");
  if (text.empty()) slot_->is_said = false;
  const std::unique_ptr<const std::string> old(
      slot_->text.exchange(text.empty() ? nullptr : new std::string(std::move(text))));
  slot_->wait_for_readers();
}

void LastWords::note_in(int file, std::size_t offset) {
  if (slot_ == nullptr) return;
  slot_->offset = offset;
  slot_->file = file;
}

}  // namespace accl::runtime
