#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"
#include "transport/socket/address.h"

// RDMA ports as values, and the choice among them. Nothing here needs a device or rdma-core.
namespace accl::transport {

enum class Fabric : std::uint8_t { kInfiniBand, kRoce, kIwarp };

// What NCCL_IB_HCA says of where a port is plugged in, or -1. Ports of one rail share a switch, and
// ports of different planes cannot reach each other.
struct Cabling {
  std::int16_t rail = -1;
  std::int16_t plane = -1;

  bool operator==(const Cabling&) const = default;
};

// One port of an RDMA device, as its peers see it.
struct Rail {
  static constexpr std::size_t kMost = 64;

  std::string device;
  std::uint8_t port = 1;
  Fabric fabric = Fabric::kInfiniBand;
  bool preferred = false;
  std::string fault;          // Why it cannot be used just now, as "is down".
  Address address;            // Not on InfiniBand.
  std::uint16_t cm_port = 0;  // Where rdma_cm listens, or zero if it does not.
  Cabling cabling;
  // For the out-of-band exchange.
  std::array<std::uint8_t, 16> gid{};
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;

  static Rail read(WireReader& reader);
  void write(WireWriter& writer) const;

  // As "mlx5_0:1".
  std::string name() const;
  // As "mlx5_0:1 (RoCE, 198.18.0.1)".
  std::string describe() const;
  bool shares_subnet_with(const Rail& other) const;
};

// A rail of ours and one of a peer's, by their places in the two lists.
struct Pairing {
  std::uint8_t own = 0;
  std::uint8_t theirs = 0;

  bool operator==(const Pairing&) const = default;
};

// Applies NCCL_IB_HCA's syntax: that of matches_interface, where each name may end in
// ":PORT:RAIL:PLANE", with any of the three empty or left off. Nothing if the port is not to be
// used.
std::optional<Cabling> matches_hca(std::string_view filter, std::string_view device, int port);

// Every pairing that may connect, the likeliest to work well first.
std::vector<Pairing> plan_pairings(std::span<const Rail> own, std::span<const Rail> theirs);

// The first of `planned`, and up to three more that are as promising and share no rail with it or
// each other.
std::vector<Pairing> parallel_pairings(std::span<const Rail> own, std::span<const Rail> theirs,
                                       std::span<const Pairing> planned);

}  // namespace accl::transport
