#include "transport/socket/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <ranges>

#include "accl/info.h"
#include "base/error.h"

namespace accl::transport {
namespace {

constexpr std::array<std::uint8_t, 12> kMappedV4{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

bool is_ip(const sockaddr* address) {
  return address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6);
}

// IFF_RUNNING follows the carrier by up to a second, as in a container that has just started.
bool is_working(unsigned flags) {
  constexpr unsigned kCarrier = 1U << 16;  // IFF_LOWER_UP, which <net/if.h> lacks.
  return (flags & IFF_UP) != 0 && (flags & (IFF_RUNNING | kCarrier)) != 0;
}

std::uint8_t prefix_of(const sockaddr& netmask) {
  const Address mask = Address::from(netmask);
  int ones = mask.is_v4() ? 80 : 0;  // The mapped form supplies 16 more.
  for (const std::uint8_t byte : mask.bytes) ones += std::popcount(byte);
  return static_cast<std::uint8_t>(ones);
}

// Lower is likelier to be the cluster's network.
int preference(const Interface& interface) {
  if (interface.address.is_loopback()) return 4;
  const bool is_side_network = matches_interface(
      "docker,br-,virbr,veth,cni,flannel,cali,lxc,lxd,tun,tap,wg,tailscale,zt,kube,nodelocal",
      interface.name);
  return (is_side_network ? 2 : 0) + (interface.address.is_v4() ? 0 : 1);
}

// Those that are down come last.
std::vector<Interface> all_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);

  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (!is_ip(entry->ifa_addr)) continue;
    Interface interface{entry->ifa_name, Address::from(*entry->ifa_addr),
                        is_working(entry->ifa_flags)};
    if (is_ip(entry->ifa_netmask)) interface.address.prefix = prefix_of(*entry->ifa_netmask);
    if (!interface.address.is_link_local()) interfaces.push_back(std::move(interface));
  }
  std::ranges::stable_sort(
      interfaces, {}, [](const Interface& one) { return std::pair(!one.is_up, preference(one)); });
  return interfaces;
}

}  // namespace

Address Address::from(const sockaddr& address) {
  Address result;
  if (address.sa_family == AF_INET) {
    std::ranges::copy(kMappedV4, result.bytes.begin());
    std::memcpy(&result.bytes[12], &reinterpret_cast<const sockaddr_in&>(address).sin_addr, 4);
  } else {
    std::memcpy(result.bytes.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, 16);
  }
  return result;
}

bool Address::is_v4() const { return std::ranges::equal(kMappedV4, std::span(bytes).first(12)); }

bool Address::is_loopback() const {
  return is_v4() ? bytes[12] == 127 : std::memcmp(bytes.data(), &in6addr_loopback, 16) == 0;
}

bool Address::is_private() const {
  if (!is_v4()) {
    return (bytes[0] & 0xfe) == 0xfc || is_link_local() || is_loopback() || same_host_as({});
  }
  const int first = bytes[12];
  const int second = bytes[13];
  return first == 10 || first == 127 || (first == 169 && second == 254) ||
         (first == 172 && second / 16 == 1) || (first == 192 && second == 168) ||
         (first == 198 && second / 2 == 9);
}

bool Address::reaches_directly(const Address& other) const {
  for (int bit = 0; bit < std::min<int>(prefix, 128); ++bit) {
    if (((bytes[bit / 8] ^ other.bytes[bit / 8]) & (0x80 >> (bit % 8))) != 0) return false;
  }
  return true;
}

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(is_v4() ? AF_INET : AF_INET6, &bytes[is_v4() ? 12 : 0], text.data(), text.size());
  return text.data();
}

socklen_t Address::to_sockaddr(std::uint16_t port, sockaddr_storage& storage) const {
  storage = {};
  if (is_v4()) {
    auto& v4 = reinterpret_cast<sockaddr_in&>(storage);
    v4.sin_family = AF_INET;
    v4.sin_port = htons(port);
    std::memcpy(&v4.sin_addr, &bytes[12], 4);
    return sizeof v4;
  }
  auto& v6 = reinterpret_cast<sockaddr_in6&>(storage);
  v6.sin6_family = AF_INET6;
  v6.sin6_port = htons(port);
  std::memcpy(&v6.sin6_addr, bytes.data(), 16);
  return sizeof v6;
}

bool matches_interface(std::string_view filter, std::string_view name) {
  const auto strip = [&](char mark) {
    const bool present = filter.starts_with(mark);
    if (present) filter.remove_prefix(1);
    return present;
  };
  const bool excludes = strip('^');
  const bool exact = strip('=');
  bool listed = false;
  for (const auto piece : std::views::split(filter, ',')) {
    std::string_view word(piece.begin(), piece.end());
    while (word.starts_with(' ')) word.remove_prefix(1);
    while (word.ends_with(' ')) word.remove_suffix(1);
    const std::string_view stem = word.substr(0, word.find(':'));  // NCCL drops what follows.
    listed |= !stem.empty() && (exact ? name == word || name == stem : name.starts_with(stem));
  }
  return listed != excludes;
}

std::vector<Interface> working_interfaces() {
  std::vector<Interface> interfaces = all_interfaces();
  std::erase_if(interfaces, [](const Interface& one) { return !one.is_up; });
  return interfaces;
}

InterfaceFilter::InterfaceFilter(bool for_gloo)
    : names_(for_gloo ? setting("GLOO_SOCKET_IFNAME") : ""), is_gloos_(is_set()) {
  if (is_gloos_) return;
  names_ = setting("NCCL_SOCKET_IFNAME");
  family_ = setting("NCCL_SOCKET_FAMILY");
}

bool InterfaceFilter::allows(const Interface& interface) const {
  return (!is_set() || matches_interface(is_gloos_ ? "=" + names_ : names_, interface.name)) &&
         (family_.empty() || interface.address.is_v4() == (family_ == "af_inet"));
}

std::vector<Interface> InterfaceFilter::usable() const {
  std::vector<Interface> interfaces = working_interfaces();
  std::erase_if(interfaces, [&](const Interface& one) { return !allows(one); });
  return interfaces;
}

std::vector<Interface> InterfaceFilter::expected() const {
  std::vector<Interface> interfaces = all_interfaces();
  // A bridge with nothing on it is down too, and stays so.
  std::erase_if(interfaces, [&](const Interface& one) {
    return !allows(one) || (!one.is_up && preference(one) > 1);
  });
  return interfaces;
}

std::string InterfaceFilter::describe_lack() const {
  constexpr std::size_t kMostListed = 16;
  std::string rules =
      is_set() ? concat(is_gloos_ ? "GLOO" : "NCCL", "_SOCKET_IFNAME=", names_) : "";
  if (!family_.empty()) rules += concat(is_set() ? " with " : "", "NCCL_SOCKET_FAMILY=", family_);
  const std::vector<Interface> interfaces = all_interfaces();
  std::string list;
  for (const Interface& one :
       std::span(interfaces).first(std::min(interfaces.size(), kMostListed))) {
    list += concat(list.empty() ? "" : ", ", one.name, " (", one.address.text(),
                   one.is_up ? ")" : ", down)");
  }
  return concat("has no network interface that is up", rules.empty() ? "" : " and matches " + rules,
                "; its interfaces are: ", list.empty() ? "none with an address" : list);
}

std::vector<Address> InterfaceFilter::to_bind(std::span<const Interface> offered) const {
  constexpr std::size_t kMostSockets = 32;
  const auto is_loopback = [](const Interface& one) { return one.address.is_loopback(); };
  if (std::ranges::all_of(offered, is_loopback)) {
    offered = offered.first(std::min<std::size_t>(offered.size(), 1));
  } else if (!is_set()) {
    return {wildcard_for(offered)};
  }
  std::vector<Address> addresses;
  for (const Interface& one : offered.first(std::min(offered.size(), kMostSockets)))
    addresses.push_back(one.address);
  return addresses;
}

Address wildcard_for(std::span<const Interface> interfaces) {
  const auto is_v4 = [](const Interface& one) { return one.address.is_v4(); };
  if (!std::ranges::all_of(interfaces, is_v4)) return {};  // "::", which takes IPv4 too.
  const sockaddr_in any{.sin_family = AF_INET};
  return Address::from(reinterpret_cast<const sockaddr&>(any));
}

std::string Route::text() const {
  return spare ? "a connection that it opens" : concat(to.text(), " port ", port);
}

std::vector<Route> plan_routes(std::span<const Interface> own, std::span<const Address> theirs) {
  const auto is_ours = [&](const Address& address) {
    return address.is_loopback() || std::ranges::any_of(own, [&](const Interface& interface) {
             return interface.address.same_host_as(address);
           });
  };
  std::vector<Route> routes;
  for (const Address& to : theirs) {
    const auto is_near = [&](const Interface& one) { return one.address.reaches_directly(to); };
    // Where several cards share one network, each of the peer's addresses gets a card of ours.
    auto near = std::ranges::find_if(own, [&](const Interface& one) {
      return is_near(one) && std::ranges::none_of(routes, [&](const Route& route) {
               return route.from && route.from->same_host_as(one.address);
             });
    });
    if (near == own.end()) near = std::ranges::find_if(own, is_near);
    routes.push_back({to, near == own.end() ? std::nullopt : std::optional(near->address)});
  }
  // An address that we have too, as every host has docker0's, leads back to this machine.
  std::ranges::stable_sort(routes, {}, [&](const Route& route) {
    if (is_ours(route.to)) return route.to.is_loopback() ? 2 : 3;
    return route.from ? 0 : 1;
  });
  return routes;
}

std::size_t count_parallel_routes(std::span<const Interface> own, std::span<const Route> routes) {
  std::vector<std::string_view> cards;
  for (const Route& route : routes) {
    const auto card = std::ranges::find_if(own, [&](const Interface& interface) {
      return route.from && interface.address.same_host_as(*route.from);
    });
    if (card == own.end() || preference(*card) > 1 || std::ranges::count(cards, card->name) != 0)
      break;
    cards.push_back(card->name);
  }
  return cards.size();
}

std::vector<Address> resolve(const std::string& host) {
  const addrinfo hints{.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int status = getaddrinfo(host.c_str(), nullptr, &hints, &first);
  if (status != 0) {
    fail(ErrorCode::kSystem, "cannot find the address of \"", host, "\": ", gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (is_ip(entry->ai_addr)) addresses.push_back(Address::from(*entry->ai_addr));
  }
  return addresses;
}

}  // namespace accl::transport
