#include <algorithm>
#include <array>
#include <cstdlib>
#include <future>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "cuda_driver.h"
#include "library.h"
#include "nccl_api.h"
#include "netns.h"
#include "record.h"

namespace accl::bench {
namespace {

// In the order of NCCL's numbering.
constexpr std::array kTypes{DataType::kInt8,     DataType::kUInt8,      DataType::kInt32,
                            DataType::kUInt32,   DataType::kInt64,      DataType::kUInt64,
                            DataType::kFloat16,  DataType::kFloat32,    DataType::kFloat64,
                            DataType::kBFloat16, DataType::kFloat8E4M3, DataType::kFloat8E5M2};
constexpr std::array kOps{ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMax, ReduceOp::kMin,
                          ReduceOp::kAverage};

template <typename Table, typename Enum>
int number_of(const Table& table, Enum value) {
  const auto found = std::ranges::find(table, value);
  if (found == table.end()) throw std::runtime_error("NCCL has no " + std::string(name_of(value)));
  return static_cast<int>(found - table.begin());
}

// The bits of a factor, which is 1 or 2. Doubling a float adds one to its exponent.
std::uint64_t encode_factor(DataType type, Factor factor) {
  const std::uint64_t doubled = factor == 2.0 ? 1 : 0;
  const auto as_float = [&](int exponent_bits, int fraction_bits) {
    return ((std::uint64_t{1} << (exponent_bits - 1)) - 1 + doubled) << fraction_bits;
  };
  switch (type) {
    case DataType::kFloat8E4M3:
      return as_float(4, 3);
    case DataType::kFloat8E5M2:
      return as_float(5, 2);
    case DataType::kFloat16:
      return as_float(5, 10);
    case DataType::kBFloat16:
      return as_float(8, 7);
    case DataType::kFloat32:
      return as_float(8, 23);
    case DataType::kFloat64:
      return as_float(11, 52);
    default:
      return 1 + doubled;
  }
}

using ByPeer = std::map<int, Buffer>;

ByPeer by_peer(const std::vector<Buffer>& blocks) {
  ByPeer peers;
  for (const Buffer& block : blocks) peers.emplace(static_cast<int>(peers.size()), block);
  return peers;
}

ByPeer equal_blocks(const Buffer& buffer, int ranks) {
  ByPeer peers;
  Buffer block = buffer;
  block.count /= ranks;
  for (int peer = 0; peer < ranks; ++peer) {
    peers[peer] = block;
    block.data = static_cast<std::byte*>(block.data) + block.bytes();
  }
  return peers;
}

class NcclLibrary final : public Library {
 public:
  NcclLibrary(const nccl::Api& api, const nccl::Id& id, int rank, int size)
      : api_(api), rank_(rank), size_(size) {
    api_.init_rank(&comm_, size, id, rank);
  }
  ~NcclLibrary() override { api_.destroy.unchecked(comm_); }

  std::function<void()> bind(const Arguments& a) override {
    const int type = number_of(kTypes, a.input.type);
    const std::shared_ptr<int> op = make_op(a, type);
    const void* in = a.input.data;
    void* out = a.output.data;
    const std::size_t count = a.input.count;
    switch (a.call) {
      case Call::kAllReduce:
        return [=, this, &a] { api_.all_reduce(in, out, count, type, *op, comm_, a.stream); };
      case Call::kAllGather:
        return [=, this, &a] { api_.all_gather(in, out, count, type, comm_, a.stream); };
      case Call::kReduceScatter:
        return [=, this, &a] {
          api_.reduce_scatter(in, out, a.output.count, type, *op, comm_, a.stream);
        };
      case Call::kBroadcast:
        return [=, this, &a] { api_.broadcast(in, out, count, type, a.root, comm_, a.stream); };
      case Call::kReduce:
        return [=, this, &a] { api_.reduce(in, out, count, type, *op, a.root, comm_, a.stream); };
      case Call::kGather:
        return exchange(a, {{a.root, a.input}}, equal_blocks(a.output, size_));
      case Call::kScatter:
        return exchange(a, equal_blocks(a.input, size_), {{a.root, a.output}});
      case Call::kAllToAll:
        return exchange(a, equal_blocks(a.input, size_), equal_blocks(a.output, size_));
      case Call::kAllToAllUneven:
        return exchange(a, by_peer(a.input_blocks), by_peer(a.output_blocks));
      case Call::kSendReceive:
        return exchange(a, {{(rank_ + 1) % size_, a.input}},
                        {{(rank_ + size_ - 1) % size_, a.output}});
      case Call::kBarrier:  // NCCL has none. This is what torch makes of it.
        return [=, this, &a] {
          api_.all_reduce(out, out, 1, type, *op, comm_, a.stream);
          cuda::driver().synchronize(a.stream);
        };
    }
    throw std::logic_error("unknown call");
  }

  void register_buffer(const Buffer& buffer) override {
    void* handle = nullptr;
    api_.register_buffer(comm_, buffer.data, buffer.bytes(), &handle);
  }

  void group(const std::function<void()>& calls) override {
    api_.group_start();
    calls();
    api_.group_end();
  }

  void check() override {
    int error = 0;
    api_.async_error(comm_, &error);
    api_.file.check(error, "a call on the stream");
  }

 private:
  std::shared_ptr<int> make_op(const Arguments& a, int type) {
    if (a.reduction.op != ReduceOp::kPremulSum) {
      return std::make_shared<int>(number_of(kOps, a.reduction.op));
    }
    constexpr int kScalarOnHost = 1;
    std::uint64_t factor = encode_factor(a.input.type, a.reduction.factor);
    int op = 0;
    api_.create_premul_sum(&op, &factor, type, kScalarOnHost, comm_);
    return {new int(op), [this](const int* made) {
              api_.destroy_op.unchecked(*made, comm_);
              delete made;
            }};
  }

  std::function<void()> exchange(const Arguments& a, ByPeer sends, ByPeer receives) {
    const auto is_empty = [](const auto& entry) { return entry.second.count == 0; };
    std::erase_if(sends, is_empty);
    std::erase_if(receives, is_empty);
    return [this, &a, sends, receives, type = number_of(kTypes, a.input.type)] {
      api_.group_start();
      for (const auto& [peer, block] : sends) {
        api_.send(block.data, block.count, type, peer, comm_, a.stream);
      }
      for (const auto& [peer, block] : receives) {
        api_.receive(block.data, block.count, type, peer, comm_, a.stream);
      }
      api_.group_end();
    };
  }

  const nccl::Api& api_;
  int rank_;
  int size_;
  nccl::Comm comm_ = nullptr;
};

// A copy of NCCL settles its host's identity and interfaces once, in its first communicator.
std::shared_ptr<nccl::Api> load_for_host(const Job& job, const Placement& placement) {
  const Host& host = job.hosts[placement.host];
  enter_netns(host.netns);
  cuda::use_gpu(placement.gpu);
  if (!host.netns.empty()) setenv("NCCL_HOSTID", host.netns.c_str(), 1);
  auto api = std::make_shared<nccl::Api>(nccl::Api{nccl::File(host.nccl)});
  if (job.p2p_transport != 0) api->file.deny_peer_access(job.p2p_transport);
  if (!host.netns.empty()) {
    nccl::Comm alone = nullptr;
    api->init_all(&alone, 1, &placement.gpu);
    api->destroy(alone);
    unsetenv("NCCL_HOSTID");
  }
  return api;
}

}  // namespace

Connect load_nccl(const Job& job) {
  std::vector<std::shared_ptr<nccl::Api>> copies(job.hosts.size());
  for (const Placement& placement : job.placements) {
    auto& copy = copies[placement.host];
    // On a thread of its own, which may be left in the host's namespace.
    if (!copy)
      copy = std::async(std::launch::async, load_for_host, std::cref(job), placement).get();
  }
  int version = 0;
  copies[job.placements.front().host]->version(&version);
  send_record(
      {{"version", std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) +
                       "." + std::to_string(version % 100)}});

  return [&job, copies](Team& team, int thread) {
    const nccl::Api& api = *copies[job.placements[thread].host];
    const int rank = job.rank_of(thread);
    nccl::Id id;
    if (rank == 0) api.create_id(&id);
    team.share(thread, id.bytes);
    return std::make_unique<NcclLibrary>(api, id, rank, job.ranks());
  };
}

}  // namespace accl::bench
