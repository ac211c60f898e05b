// The functions of accl/monitor.h.

#include <atomic>
#include <deque>

#include "runtime/endpoint.h"
#include "runtime/monitor/ledger.h"
#include "runtime/monitor/monitor.h"

namespace accl {

Stats stats() {
  Stats present;
  for (const auto& endpoint : runtime::Monitor::enlisted()) {
    endpoint->run([&] { endpoint->monitor().post(present); });
  }
  Stats all = runtime::Ledger::of_process().totals();
  all.open_groups = present.open_groups;
  all.oldest_call_seconds = present.oldest_call_seconds;
  return all;
}

std::vector<Dump> dump() {
  const auto endpoints = runtime::Monitor::enlisted();
  std::vector<Dump> dumps(endpoints.size());
  std::deque<std::atomic<bool>> done(endpoints.size());
  for (std::size_t index = 0; index < endpoints.size(); ++index) {
    runtime::Endpoint& endpoint = *endpoints[index];
    const auto deliver = [&engine = endpoint.engine(), &kept = dumps[index],
                          &is_done = done[index]](const Dump& dump) {
      kept = dump;
      is_done = true;
      engine.notify();
    };
    endpoint.run([&] { endpoint.monitor().ask("call", deliver); });
  }
  for (std::size_t index = 0; index < endpoints.size(); ++index) {
    while (!endpoints[index]->engine().wait(done[index], runtime::Engine::kTick)) {
    }
  }
  return dumps;
}

}  // namespace accl
