#include "accl/communicator.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/arguments.h"
#include "runtime/member.h"
#include "runtime/startup/join.h"
#include "runtime/startup/rendezvous.h"

namespace accl {
namespace {

using runtime::CallBuilder;
using runtime::Member;

// Runs a collective whose arguments `describe` gives.
template <typename Describe>
Work run(Member& member, Collective collective, const CallOptions& options,
         const Describe& describe) {
  member.check_usable();
  CallBuilder builder(collective, member.group().rank(), member.group().size());
  runtime::Call* call = nullptr;
  try {
    describe(builder);
    call = &builder.finish();
    if (call->device != kHostMemory) member.check_device(call->device);
  } catch (const Error& error) {
    member.take_place_of(collective, error.what());
    fail_for({member.group().rank()}, error.code(), member.group().place(name_of(collective)), ": ",
             error.what());
  }
  return member.run(std::move(*call), options);
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): part of the library's ABI.
Communicator::Communicator(const UniqueId& id, int rank, int size, Config config)
    : member_(runtime::join(id, rank, size, config)) {}

Communicator::Communicator(std::unique_ptr<Member> member, std::vector<int> parent_ranks)
    : member_(std::move(member)), parent_ranks_(std::move(parent_ranks)) {}
Communicator::Communicator(Communicator&& other) noexcept = default;
Communicator& Communicator::operator=(Communicator&& other) noexcept = default;
Communicator::~Communicator() = default;

int Communicator::rank() const { return member_->group().rank(); }
int Communicator::size() const { return member_->group().size(); }
const std::string& Communicator::name() const { return member_->group().config().name; }

Work Communicator::all_reduce(const Buffer& input, const Buffer& output, Reduction reduction,
                              const CallOptions& options) {
  return run(*member_, Collective::kAllReduce, options, [&](CallBuilder& call) {
    call.set_input(input);
    call.set_output(output);
    call.set_reduction(reduction);
  });
}

Work Communicator::all_gather(const Buffer& input, Blocks output, const CallOptions& options) {
  return run(*member_, Collective::kAllGather, options, [&](CallBuilder& call) {
    call.set_input(input);
    call.set_output(output);
  });
}

Work Communicator::reduce_scatter(Blocks input, const Buffer& output, Reduction reduction,
                                  const CallOptions& options) {
  return run(*member_, Collective::kReduceScatter, options, [&](CallBuilder& call) {
    call.set_output(output);
    call.set_input(input);
    call.set_reduction(reduction);
  });
}

Work Communicator::broadcast(const Buffer& input, const Buffer& output, int root,
                             const CallOptions& options) {
  return run(*member_, Collective::kBroadcast, options, [&](CallBuilder& call) {
    call.set_root(root);
    if (rank() == root) call.set_input(input);
    call.set_output(output);
  });
}

Work Communicator::reduce(const Buffer& input, const Buffer& output, int root, Reduction reduction,
                          const CallOptions& options) {
  return run(*member_, Collective::kReduce, options, [&](CallBuilder& call) {
    call.set_root(root);
    call.set_input(input);
    if (rank() == root) call.set_output(output);
    call.set_reduction(reduction);
  });
}

Work Communicator::gather(const Buffer& input, Blocks output, int root,
                          const CallOptions& options) {
  return run(*member_, Collective::kGather, options, [&](CallBuilder& call) {
    call.set_root(root);
    call.set_input(input);
    if (rank() == root) call.set_output(output);
  });
}

Work Communicator::scatter(Blocks input, const Buffer& output, int root,
                           const CallOptions& options) {
  return run(*member_, Collective::kScatter, options, [&](CallBuilder& call) {
    call.set_root(root);
    call.set_output(output);
    if (rank() == root) call.set_input(input);
  });
}

Work Communicator::all_to_all(Blocks input, Blocks output, const CallOptions& options) {
  return run(*member_, Collective::kAllToAll, options, [&](CallBuilder& call) {
    call.set_input(input);
    call.set_output(output);
  });
}

Work Communicator::barrier(const CallOptions& options) {
  return run(*member_, Collective::kBarrier, options, [](CallBuilder&) {});
}

Work Communicator::transfer(std::span<const Transfer> transfers, const CallOptions& options) {
  member_->check_usable();
  if (transfers.empty()) return {};
  try {
    runtime::check_transfers(transfers, size());
  } catch (const Error& error) {
    fail(error.code(), member_->group().place("a transfer"), ": ", error.what());
  }
  if (transfers[0].buffer.device != kHostMemory) member_->check_device(transfers[0].buffer.device);
  return member_->run(std::vector(transfers.begin(), transfers.end()), options);
}

Work Communicator::send(const Buffer& buffer, int peer, int tag, const CallOptions& options) {
  return transfer(std::array{Transfer{Transfer::Direction::kSend, buffer, peer, tag}}, options);
}

Work Communicator::receive(const Buffer& buffer, int peer, int tag, const CallOptions& options) {
  return transfer(std::array{Transfer{Transfer::Direction::kReceive, buffer, peer, tag}}, options);
}

void Communicator::reject(Collective collective, const std::string& reason) {
  run(*member_, collective, {}, [&](CallBuilder&) { fail(ErrorCode::kInvalidArgument, reason); });
  fail(ErrorCode::kInternal, "ACCL bug: a rejected call ran");
}

std::optional<Communicator> Communicator::split(int color, int key, std::optional<Config> config) {
  member_->check_usable();
  const runtime::Group& parent = member_->group();
  const std::uint64_t id = member_->next_split_id(color);
  // Made before the exchange, after which a quicker rank's messages may arrive.
  std::unique_ptr<Member> child;
  if (color >= 0) {
    if (!config) {
      config = parent.config();
      config->name = concat(name(), "/", color);
    }
    child = std::make_unique<Member>(member_->endpoint(), id, std::move(*config));
  }

  std::array own{color, key};
  std::vector<std::array<int, 2>> all(size());
  all_gather({own.data(), own.size(), DataType::kInt32},
             std::array{Buffer{all.data(), all.size() * own.size(), DataType::kInt32}});
  if (!child) return {};

  std::vector<std::pair<int, int>> order;
  for (int peer = 0; peer < size(); ++peer) {
    if (all[peer][0] == color) order.emplace_back(all[peer][1], peer);
  }
  std::ranges::sort(order);
  std::vector<runtime::Card> cards;
  cards.reserve(order.size());
  std::vector<int> peers;
  for (const auto& [ignored, peer] : order) {
    cards.push_back(parent.card(peer));
    peers.push_back(peer);
  }
  cards.front().profile = parent.card(0).profile;
  const auto place = std::ranges::find(order, std::pair(key, rank())) - order.begin();
  child->form(static_cast<int>(place), std::move(cards), member_->seat());
  return Communicator(std::move(child), std::move(peers));
}

UniqueId Communicator::derive_id(std::string_view job, int first_rank) const {
  if (first_rank < 0 || first_rank >= size()) {
    fail(ErrorCode::kInvalidArgument, "rank ", first_rank, " is not in a group of ", size());
  }
  const runtime::Group& group = member_->group();
  runtime::Invitation invitation = runtime::Invitation::to_meet_at(
      group.card(first_rank), hash_text(job, group.id()), group.topology().host_count() > 1);
  invitation.for_gloo = group.endpoint().is_for_gloo();
  return invitation.write();
}

void Communicator::attach_device(int device) {
  member_->check_usable();
  member_->attach(device);
}

std::uint64_t Communicator::register_buffer(const Buffer& buffer) {
  member_->check_usable();
  if (buffer.data == nullptr) {
    fail(ErrorCode::kInvalidArgument, member_->group().place("register_buffer"),
         ": the buffer is null");
  }
  return member_->register_buffer(buffer);
}

void Communicator::deregister_buffer(std::uint64_t id) { member_->deregister_buffer(id); }

std::vector<Candidate> Communicator::candidates(Collective collective, std::size_t block_bytes,
                                                bool on_device, DataType type, ReduceOp op) {
  member_->check_usable();
  check_rule({.collective = collective});
  return member_->candidates(collectives::Demand::of(collective, type, op, 0, on_device),
                             collective == Collective::kAllToAll ? 0 : block_bytes);
}

std::vector<Rule> Communicator::rules() const { return member_->rules(); }

void Communicator::set_rules(std::vector<Rule> rules) {
  member_->check_usable();
  try {
    if (rules.size() > kMostRules) {
      fail(ErrorCode::kInvalidArgument, "a group takes at most ", kMostRules, " rules");
    }
    for (const Rule& rule : rules) check_rule(rule);
  } catch (const Error& error) {
    reject(Collective::kAllGather, concat("set_rules: ", error.what()));
  }
  member_->set_rules(std::move(rules));
}

ClusterShape Communicator::cluster_shape(int device) {
  member_->check_usable();
  return member_->shape(device);
}

void Communicator::synchronize() { member_->synchronize(); }
std::exception_ptr Communicator::error() const { return member_->error(); }

bool Communicator::failed() const { return member_->group().failed(); }

std::vector<int> Communicator::ranks_at_fault() const {
  try {
    if (error()) std::rethrow_exception(error());
  } catch (const Error& failure) {
    return {failure.ranks().begin(), failure.ranks().end()};
  }
  return {};
}

void Communicator::abort(const std::string& reason) { member_->group().abort(reason); }
void Communicator::close(const CloseOptions& options) { member_->close(options); }

}  // namespace accl
