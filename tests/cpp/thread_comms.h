#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/bootstrap/rendezvous.h"
#include "runtime/comm/comm_impl.h"
#include "thread_ranks.h"

namespace accl::test {

// Runs `body` on a thread for each letter of `hosts`. Ranks with the same letter share a host.
inline void run_comms(std::string_view hosts, const std::function<void(runtime::CommImpl&)>& body) {
  const runtime::BootstrapId bootstrap_id = runtime::BootstrapId::read(UniqueId::create());
  const auto size = static_cast<int>(hosts.size());
  const auto run = [&](int rank) {
    runtime::PeerInfo info = runtime::PeerInfo::of_this_thread();
    info.host = hash_of(info.host, hosts[rank]);
    const auto worker = std::make_shared<runtime::Worker>(std::move(info));
    worker->engine().start();
    runtime::CommImpl comm(worker, bootstrap_id.group_id(), {.timeout = std::chrono::seconds(30)});
    comm.form(rank, runtime::meet(bootstrap_id, rank, size, worker->info(), comm.members().config(),
                                  worker->trust(), [&](const runtime::Terms& terms) {
                                    worker->listen(terms.reach);
                                    return worker->info();
                                  }));
    CHECK_NOTHROW(body(comm));
  };
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(run, rank);
}

}  // namespace accl::test
