#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "accl/communicator.h"
#include "accl/error.h"
#include "accl/export.h"

// More ways to make an id, for code that starts groups on behalf of a launcher or a framework.
namespace accl {

// As UniqueId::create(), but it opens no port: only this user's ranks on this host can join.
// With `for_gloo`, the group's ranks keep to GLOO_SOCKET_IFNAME where that is set.
ACCL_API UniqueId create_local_id(bool for_gloo = false);

// Opens a port for an id that create_local_id() returned in this process, and returns the id that
// ranks on other hosts need. Ranks may join with either.
ACCL_API UniqueId open_to_network(const UniqueId& local);

// The same id, marked as not made by rank 0, which errors then do not blame for its rendezvous.
ACCL_API UniqueId as_another_ranks(const UniqueId& id);

// An id for "HOST:PORT" or "[IPV6]:PORT" on rank 0's host, which every rank can make alone. It
// serves any number of groups, one after another.
ACCL_API UniqueId id_at(std::string_view address);

// For a rank that cannot join: gives `error` to the ranks that do, so that they need not wait for
// it. It waits up to 10 s for rank 0, and throws only what `config.interrupt` does.
ACCL_API void decline(const UniqueId& id, int rank, int size, const Error& error,
                      const Config& config = {});

}  // namespace accl
