#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "accl/communicator.h"
#include "runtime/core/peer_info.h"
#include "transport/socket/stream.h"
#include "transport/socket/trust.h"

// How a group's ranks find each other: each calls a rendezvous server and hands in its PeerInfo,
// and gets everyone's once all have come and agree about the job.
namespace accl::runtime {

// Beyond this, a group's small slots cannot hold an element for every rank.
inline constexpr int kMostRanks = 4096;

// How long a rank that cannot start waits for the others, to tell them why.
inline constexpr std::chrono::milliseconds kDeclineTime{10000};

// A UniqueId, decoded.
struct BootstrapId {
  Token token;
  bool derived = false;
  bool reusable = false;  // A derived one whose groups get their ids at the rendezvous server.
  bool for_gloo = false;
  bool is_rank_0s = true;  // Whether errors may blame rank 0 for the rendezvous server.
  std::uint16_t port = 0;  // Zero if the rendezvous server can be reached on its own machine only.
  std::string host;        // For a derived id.
  std::uint64_t server = 0;  // For any other: names the Unix socket of the process that made it.
  std::vector<transport::Address> addresses;
  // Where it is found from outside its NAT. With a `host`, only the port counts.
  std::optional<transport::Endpoint> advertised;

  static BootstrapId read(const UniqueId& id);
  // A derived one, for ranks that hold the PeerInfo of their new rank 0.
  static BootstrapId served_by(const PeerInfo& info, std::uint64_t occasion, bool across_hosts);
  UniqueId write() const;

  std::uint64_t group_id() const;
  std::uint64_t socket_name() const;
};

// What a rank must be ready for before any other learns of it. Only the rendezvous server can tell,
// once all have come, so no rank listens on a network that its group does not need.
struct Terms {
  std::uint64_t group = 0;  // Zero asks the rendezvous server to choose.
  transport::Reach reach = transport::Reach::kNone;

  static Terms read(WireReader& reader);
  void write(WireWriter& writer) const;
};

// Of the release and of the protocol.
std::string version_text();

// What a rank tells the rendezvous server. Every version starts it with the version.
struct Entry {
  std::string version;
  std::uint32_t rank = 0;
  std::uint32_t size = 0;
  std::uint64_t timeout_ms = 0;
  std::string settings;
  std::uint32_t secret_checksum = 0;
  PeerInfo info;
  Terms ready_for;
  std::uint64_t network = 0;      // Equal for ranks in one network namespace, and in its clones.
  std::vector<int> nearby;        // Ranks whose Unix sockets it has reached.
  std::optional<Error> failure;   // Why it cannot start.
  std::vector<int> global_ranks;  // Of the whole group, or empty. They name those that never come.

  WireWriter write() const;
};

// A rank's number in a start-up message. `global_ranks` is empty unless the program gave them.
inline int shown_rank(std::span<const int> global_ranks, std::uint32_t rank) {
  return rank < global_ranks.size() ? global_ranks[rank] : static_cast<int>(rank);
}

// For a rank that only tells why it cannot start, which may be a bad setting. If its secret cannot
// be read it has none, and so at least reaches its own host.
transport::Trust trust_to_decline();
// As decline().
void decline_under(const transport::Trust& trust, const UniqueId& id, int rank, int size,
                   const Error& error, const Config& config);

// Gets a rank ready for the terms, and returns its PeerInfo.
using Prepare = std::function<PeerInfo(const Terms&)>;

// Reads one length-prefixed record from a stream, a little at a time.
class RecordReader {
 public:
  explicit RecordReader(std::size_t limit) : limit_(limit) {}
  // Returns whether the record is whole. Throws if the stream ends or the record is too long.
  bool read(transport::Socket& socket);
  std::span<const std::byte> record() const {
    return std::span(bytes_).subspan(sizeof(std::uint32_t));
  }

 private:
  std::size_t limit_;
  std::size_t size_ = sizeof(std::uint32_t);  // With the prefix.
  std::vector<std::byte> bytes_;
  std::size_t received_ = 0;
};

WireWriter make_record(const WireWriter& body);

// Hands in the entry, and again if the rendezvous server sets terms. Returns all ranks' PeerInfos.
std::vector<PeerInfo> visit(const BootstrapId& bootstrap_id, Entry entry, const Config& config,
                            const transport::Trust& trust, const Prepare& prepare);
// Opens a derived id's session in this process, unless this host has it open.
void open_derived(const BootstrapId& bootstrap_id, const Config& config,
                  const transport::Trust& trust);
// The same as visit(), but rank 0 of a derived bootstrap id first opens the session.
std::vector<PeerInfo> meet(const BootstrapId& bootstrap_id, int rank, int size,
                           const PeerInfo& info, const Config& config,
                           const transport::Trust& trust, const Prepare& prepare);

}  // namespace accl::runtime
