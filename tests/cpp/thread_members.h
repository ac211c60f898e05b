#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/member.h"
#include "runtime/startup/rendezvous.h"
#include "thread_ranks.h"

namespace accl::test {

// Runs `body` on a thread for each letter of `hosts`. Ranks with the same letter share a host.
inline void run_members(std::string_view hosts, const std::function<void(runtime::Member&)>& body) {
  const runtime::Invitation invitation = runtime::Invitation::read(UniqueId::create());
  const auto size = static_cast<int>(hosts.size());
  const auto run = [&](int rank) {
    runtime::Card card = runtime::Card::of_this_thread();
    card.host = hash_of(card.host, hosts[rank]);
    const auto endpoint = std::make_shared<runtime::Endpoint>(std::move(card));
    endpoint->engine().start();
    runtime::Member member(endpoint, invitation.group_id(), {.timeout = std::chrono::seconds(30)});
    member.form(rank, runtime::meet(invitation, rank, size, endpoint->card(),
                                    member.group().config(), [&](const runtime::Terms& terms) {
                                      endpoint->listen(terms.reach);
                                      return endpoint->card();
                                    }));
    CHECK_NOTHROW(body(member));
  };
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(run, rank);
}

}  // namespace accl::test
