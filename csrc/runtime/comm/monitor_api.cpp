// The functions of accl/monitor.h.

#include <atomic>
#include <deque>

#include "runtime/comm/worker.h"
#include "runtime/diagnose/monitor.h"
#include "runtime/diagnose/stats_table.h"

namespace accl {

Stats stats() {
  Stats present;
  for (const auto& worker : runtime::Worker::all()) {
    worker->engine().run([&] { worker->monitor().post(present); });
  }
  Stats all = runtime::StatsTable::of_process().totals();
  all.open_groups = present.open_groups;
  all.oldest_call_seconds = present.oldest_call_seconds;
  return all;
}

std::vector<std::string> records() {
  std::vector<std::string> all;
  for (const auto& worker : runtime::Worker::all()) {
    worker->engine().run([&] { all.push_back(worker->monitor().whole_record()); });
  }
  return all;
}

std::vector<Dump> dump() {
  const auto workers = runtime::Worker::all();
  std::vector<Dump> dumps(workers.size());
  std::deque<std::atomic<bool>> done(workers.size());
  for (std::size_t index = 0; index < workers.size(); ++index) {
    runtime::Worker& worker = *workers[index];
    const auto deliver = [&engine = worker.engine(), &kept = dumps[index],
                          &is_done = done[index]](const Dump& dump) {
      kept = dump;
      is_done = true;
      engine.notify();
    };
    worker.engine().run([&] { worker.monitor().ask("call", deliver); });
  }
  for (std::size_t index = 0; index < workers.size(); ++index) {
    while (!workers[index]->engine().wait(done[index], runtime::ProgressEngine::kTick)) {
    }
  }
  return dumps;
}

}  // namespace accl
