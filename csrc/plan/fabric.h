#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace accl::plan {

// A host with more ranks than this uses no peer access.
inline constexpr int kMostGpus = 16;
inline constexpr int kMostLanes = 18;

// What one GPU has toward another.
struct Wire {
  bool reaches = false;    // It can read and write the other's memory.
  std::uint8_t lanes = 0;  // NVLinks: to the other GPU, or into the switch.
  bool switched = false;
  bool far = false;  // It has no NVLink, and leads to another NUMA node.

  bool operator==(const Wire&) const = default;
};

// How far peer access may go.
enum class PeerLevel : std::uint8_t { kNone, kNvLink, kNumaNode, kAny };

// By NCCL_P2P_DISABLE and NCCL_P2P_LEVEL.
PeerLevel allowed_peer_level();
// The wire, or none if it goes too far.
Wire within(PeerLevel level, const Wire& wire);
inline bool are_far(int numa_node, int other) {
  return numa_node >= 0 && other >= 0 && numa_node != other;
}

// wires[a][b], where a GPU is named by its rank's place on the host.
using Wiring = std::vector<std::vector<Wire>>;

// GPUs whose kernels work together. Data between islands goes through host memory.
struct Island {
  enum class Kind : std::uint8_t { kPcie, kMesh, kSwitch };

  Kind kind = Kind::kPcie;
  std::vector<int> places;
  // Between members. A switch gives each GPU's total, and PCIe gives 1.
  std::vector<std::vector<int>> lanes;
  // The ordered pairs of members whose PCIe link leads to another NUMA node.
  std::vector<std::pair<int, int>> far_pairs;

  int size() const { return static_cast<int>(places.size()); }
  bool complete() const;  // Whether every pair is linked.
  int member_at(int place) const;
};

// How the GPUs of one host are joined.
class Fabric {
 public:
  // Islands are what NVLink joins. Without any, they are all the GPUs if each reaches every other
  // over PCIe, and otherwise single GPUs. Of a pair's two accounts, the poorer counts.
  explicit Fabric(const Wiring& wires);

  const std::vector<Island>& islands() const { return islands_; }
  const Island& island_of(int place) const { return islands_[island_of_[place]]; }
  bool linked(int place, int other) const;

 private:
  std::vector<Island> islands_;
  std::vector<int> island_of_;
};

}  // namespace accl::plan
