#pragma once

#include <cstdint>
#include <span>

#include "runtime/startup/rendezvous.h"

// One thread holds all the meetings of a process, and they share its listeners. So an id that is
// never used costs only a table entry. The thread and each listener end with their last meeting.
namespace accl::runtime::server {

// Opens a meeting to this network namespace, and returns the name of its Unix socket.
std::uint64_t open(const Token& token);
// Opens it at these addresses too, and returns the port.
std::uint16_t add_port(const Token& token, std::span<const transport::Address> addresses);
// For a meeting whose id has been given to no one.
void cancel(const Token& token);

// Opens a derived invitation's meeting, unless its name is taken. Returns false if its port is.
bool open_at(const Invitation& invitation, std::span<const transport::Address> addresses);

}  // namespace accl::runtime::server
