#include "abort_hooks.h"

#include <pybind11/pybind11.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "errors.h"

namespace accl::torch_adapter {
namespace {

// Torch's own hook writes to the store, whose host may be the one that froze.
constexpr std::chrono::seconds kHookTimeout{5};

struct RunningHooks {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<int> threads = 0;
  std::chrono::steady_clock::time_point deadline;
  bool is_stopped = false;

  // Never destroyed, since its threads are detached.
  static RunningHooks& instance() {
    static auto& running = *new RunningHooks;
    return running;
  }
};

thread_local bool on_hook_thread = false;

void run_hooks(std::shared_ptr<AbortHooks> hooks) {
  on_hook_thread = true;
  for (const auto& [id, hook] : std::exchange(hooks, nullptr)->table()) {
    try {
      (*hook)();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "ACCL: an abort hook failed: %s\n", error.what());
    }
  }
  RunningHooks& running = RunningHooks::instance();
  const std::lock_guard lock(running.mutex);
  --running.threads;
  running.changed.notify_all();
}

}  // namespace

void AbortHooks::add(std::int64_t id, Hook hook) {
  if (!hook) throw_backend_error("an abort hook must be a function");
  auto entry = std::make_shared<const Hook>(std::move(hook));
  table_.withLock([&](Table& table) { table[id].swap(entry); });
}

void AbortHooks::remove(std::int64_t id) {
  table_.withLock([&](Table& table) { return table.extract(id); });
}

void AbortHooks::clear() {
  table_.withLock([](Table& table) { return std::exchange(table, {}); });
}

bool AbortHooks::empty() const {
  return table_.withLock([](const Table& table) { return table.empty(); });
}

AbortHooks::Table AbortHooks::table() const {
  return table_.withLock([](const Table& table) { return table; });
}

void AbortTrigger::connect(const std::shared_ptr<AbortHooks>& hooks) {
  hooks_.withLock([&](auto& known) { known = hooks; });
}

void AbortTrigger::fire() {
  std::shared_ptr<AbortHooks> hooks = hooks_.withLock([](auto& known) { return known.lock(); });
  if (!hooks || hooks->empty() || has_fired_.exchange(true)) return;
  RunningHooks& running = RunningHooks::instance();
  const std::lock_guard lock(running.mutex);
  if (running.is_stopped) return;
  try {
    std::thread(run_hooks, std::move(hooks)).detach();
  } catch (const std::system_error& error) {
    std::fprintf(stderr, "ACCL: cannot run the abort hooks: %s\n", error.what());
    return;
  }
  ++running.threads;
  running.deadline = std::chrono::steady_clock::now() + kHookTimeout;
}

void await_abort_hooks() {
  RunningHooks& running = RunningHooks::instance();
  if (running.threads == 0 || on_hook_thread) return;
  std::optional<pybind11::gil_scoped_release> no_gil;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) no_gil.emplace();
  std::unique_lock lock(running.mutex);
  const auto deadline = running.deadline;
  running.changed.wait_until(lock, deadline, [&] { return running.threads == 0; });
}

void stop_abort_hooks() {
  {
    RunningHooks& running = RunningHooks::instance();
    const std::lock_guard lock(running.mutex);
    running.is_stopped = true;
  }
  await_abort_hooks();
}

}  // namespace accl::torch_adapter
