#pragma once

#include <c10/util/Synchronized.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

namespace accl::torch_adapter {

// What torch and the program want called when a backend fails. Any thread may use it.
class AbortHooks {
 public:
  using Hook = std::function<void()>;
  // By pointer, since copying or dropping a Python hook waits for the GIL.
  using Table = std::map<std::int64_t, std::shared_ptr<const Hook>>;

  // It takes the place of any other hook with that id.
  void add(std::int64_t id, Hook hook);
  void remove(std::int64_t id);
  void clear();

  bool empty() const;
  Table table() const;

 private:
  c10::Synchronized<Table> table_;
};

// Runs a backend's hooks, once, when one group fails. The core needs it before the backend exists.
class AbortTrigger {
 public:
  void connect(const std::shared_ptr<AbortHooks>& hooks);
  // Starts them on a thread of their own, since they may need the GIL, the store or the engine.
  void fire();

 private:
  c10::Synchronized<std::weak_ptr<AbortHooks>> hooks_;
  std::atomic<bool> has_fired_ = false;
};

// Waits for this process's running hooks, for a few seconds at most. It comes before an error
// reaches the program, and before the process ends.
void await_abort_hooks();
// The same at exit. No hook starts afterwards.
void stop_abort_hooks();

}  // namespace accl::torch_adapter
