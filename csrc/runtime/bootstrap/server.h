#pragma once

#include <cstdint>
#include <span>

#include "runtime/bootstrap/rendezvous.h"

// One thread holds all the sessions of a process, and they share its listeners. So an id that is
// never used costs only a table entry. The thread and each listener end with their last session.
namespace accl::runtime::server {

// Opens a session to this network namespace, and returns the name of its Unix socket.
std::uint64_t open(const Token& token);
// Opens it at these addresses too, and returns the port.
std::uint16_t add_port(const Token& token, std::span<const transport::Address> addresses);
// Has its port ask for this secret from now on, if the session is in this process.
void entrust(const Token& token, const transport::Trust& trust);
// For a session whose id has been given to no one.
void cancel(const Token& token);

// Opens a derived bootstrap id's session, unless its name is taken. Returns false if its port is.
bool open_at(const BootstrapId& bootstrap_id, std::span<const transport::Address> addresses,
             const transport::Trust& trust);

}  // namespace accl::runtime::server
