#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace accl::transport {

// An IPv6 address, or an IPv4 one in its mapped form, with the length of its network's prefix.
struct Address {
  std::array<std::uint8_t, 16> bytes{};
  std::uint8_t prefix = 128;

  static Address from(const sockaddr& address);

  bool is_v4() const;
  bool is_loopback() const;
  // Such an address needs a scope, which means nothing on another host.
  bool is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }
  // Whether it lies in a range that the Internet does not route, and that no carrier uses.
  bool is_private() const;
  bool same_host_as(const Address& other) const { return bytes == other.bytes; }
  // Whether `other` is on this address's network.
  bool reaches_directly(const Address& other) const;
  std::string text() const;
  socklen_t to_sockaddr(std::uint16_t port, sockaddr_storage& storage) const;
};

struct Interface {
  std::string name;
  Address address;
  bool is_up = true;
};

// Applies NCCL_SOCKET_IFNAME's syntax: a comma list of prefixes, which a leading ^ excludes and a
// leading = makes exact names.
bool matches_interface(std::string_view filter, std::string_view name);

// The addresses of the interfaces that are up, with the likeliest to be the cluster's first.
std::vector<Interface> working_interfaces();

// Which interfaces a rank may use, by the settings as they were when this was made.
class InterfaceFilter {
 public:
  // With `for_gloo`, GLOO_SOCKET_IFNAME, if set, takes the place of NCCL's settings.
  explicit InterfaceFilter(bool for_gloo = false);

  // Whether the user has named any interface.
  bool is_set() const { return !names_.empty(); }
  bool is_gloos() const { return is_gloos_; }
  // Those that it allows and that are up, in the order of working_interfaces(). May be empty.
  std::vector<Interface> usable() const;
  // The same, and then those that are down but may yet be the cluster's network.
  std::vector<Interface> expected() const;
  // What to say of a host that has none to use, as "has no network interface that...".
  std::string describe_lack() const;
  // What to bind, to be reached at `offered`: exactly those if the user has named interfaces or
  // they are all loopback, and else the wildcard.
  std::vector<Address> to_bind(std::span<const Interface> offered) const;

 private:
  bool allows(const Interface& interface) const;

  std::string names_;
  std::string family_;
  bool is_gloos_ = false;
};

// The address that stands for all of this host's, in the families of `interfaces`.
Address wildcard_for(std::span<const Interface> interfaces);

struct Spare;

struct Route {
  Address to;
  std::optional<Address> from;   // Our address on the same network, if we have one.
  std::uint16_t port = 0;        // Zero for the one that the peer listens on.
  std::shared_ptr<Spare> spare;  // If set, the route is that, and has no address.

  // As "198.18.0.2 port 5000".
  std::string text() const;
};

// The ways to try to another host's addresses, the likeliest first.
std::vector<Route> plan_routes(std::span<const Interface> own, std::span<const Address> theirs);

// How many of those routes, from the first, leave by network cards of their own.
std::size_t count_parallel_routes(std::span<const Interface> own, std::span<const Route> routes);

// Every address of a host name or a numeric address. Throws if it has none.
std::vector<Address> resolve(const std::string& host);

}  // namespace accl::transport
