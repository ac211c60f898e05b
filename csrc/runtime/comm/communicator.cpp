#include "accl/communicator.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/bootstrap/rendezvous.h"
#include "runtime/comm/arguments.h"
#include "runtime/comm/comm_impl.h"
#include "runtime/comm/join.h"
#include "runtime/core/counted_blocks.h"
#include "runtime/exec/transfers.h"

namespace accl {
namespace {

using runtime::CallBuilder;
using runtime::CommImpl;

// Runs a collective whose arguments `describe` gives.
template <typename Describe>
Work run(CommImpl& comm, Collective collective, const CallOptions& options,
         const Describe& describe) {
  comm.check_usable();
  CallBuilder builder(collective, comm.members().rank(), comm.members().size());
  runtime::Call* call = nullptr;
  try {
    describe(builder);
    call = &builder.finish();
    if (call->device != kHostMemory) comm.device_calls().check_device(call->device);
  } catch (const Error& error) {
    comm.take_place_of(collective, error.what());
    const runtime::Membership& members = comm.members();
    throw Error(error.code(), concat(members.place(name_of(collective)), ": ", error.what()),
                {members.rank()})
        .with_global_ranks(members.global_ranks());
  }
  return comm.run(std::move(*call), options);
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): part of the library's ABI.
Communicator::Communicator(const UniqueId& id, int rank, int size, Config config)
    : comm_(runtime::join(id, rank, size, config)) {}

Communicator::Communicator(std::unique_ptr<CommImpl> comm, std::vector<int> parent_ranks)
    : comm_(std::move(comm)), parent_ranks_(std::move(parent_ranks)) {}
Communicator::Communicator(Communicator&& other) noexcept = default;
Communicator& Communicator::operator=(Communicator&& other) noexcept = default;
Communicator::~Communicator() = default;

int Communicator::rank() const { return comm_->members().rank(); }
int Communicator::size() const { return comm_->members().size(); }
const std::string& Communicator::name() const { return comm_->members().config().name; }
std::span<const int> Communicator::global_ranks() const { return comm_->members().global_ranks(); }

int Communicator::host_of(int rank) const {
  if (rank < 0 || rank >= size()) {
    fail(ErrorCode::kInvalidArgument, "rank ", rank, " is not in a group of ", size());
  }
  return comm_->members().topology().host_of(rank);
}

Work Communicator::all_reduce(const Buffer& input, const Buffer& output, Reduction reduction,
                              const CallOptions& options) {
  return run(*comm_, Collective::kAllReduce, options, [&](CallBuilder& call) {
    call.set_input(input);
    call.set_output(output);
    call.set_reduction(reduction);
  });
}

Work Communicator::all_gather(const Buffer& input, Blocks output, const CallOptions& options) {
  return run(*comm_, Collective::kAllGather, options, [&](CallBuilder& call) {
    call.set_uneven(options.uneven);
    call.set_input(input);
    call.set_output(output);
  });
}

Work Communicator::reduce_scatter(Blocks input, const Buffer& output, Reduction reduction,
                                  const CallOptions& options) {
  return run(*comm_, Collective::kReduceScatter, options, [&](CallBuilder& call) {
    call.set_output(output);
    call.set_input(input);
    call.set_reduction(reduction);
  });
}

Work Communicator::broadcast(const Buffer& input, const Buffer& output, int root,
                             const CallOptions& options) {
  return run(*comm_, Collective::kBroadcast, options, [&](CallBuilder& call) {
    call.set_root(root);
    if (rank() == root) call.set_input(input);
    call.set_output(output);
  });
}

Work Communicator::reduce(const Buffer& input, const Buffer& output, int root, Reduction reduction,
                          const CallOptions& options) {
  return run(*comm_, Collective::kReduce, options, [&](CallBuilder& call) {
    call.set_root(root);
    call.set_input(input);
    if (rank() == root) call.set_output(output);
    call.set_reduction(reduction);
  });
}

Work Communicator::gather(const Buffer& input, Blocks output, int root,
                          const CallOptions& options) {
  return run(*comm_, Collective::kGather, options, [&](CallBuilder& call) {
    call.set_uneven(options.uneven);
    call.set_root(root);
    call.set_input(input);
    if (rank() == root) call.set_output(output);
  });
}

Work Communicator::scatter(Blocks input, const Buffer& output, int root,
                           const CallOptions& options) {
  return run(*comm_, Collective::kScatter, options, [&](CallBuilder& call) {
    call.set_uneven(options.uneven);
    call.set_root(root);
    call.set_output(output);
    if (rank() == root) call.set_input(input);
  });
}

Work Communicator::all_to_all(Blocks input, Blocks output, const CallOptions& options) {
  return run(*comm_, Collective::kAllToAll, options, [&](CallBuilder& call) {
    call.set_input(input);
    call.set_output(output);
  });
}

// The counts go first, in a call of their own, so the ranks cannot disagree about the blocks.
Work Communicator::all_to_all_counted(const Counted& input, const Counted& output, std::size_t row,
                                      const CallOptions& options) {
  const bool is_on_host = input.data.device == kHostMemory;
  std::optional<runtime::CountedBlocks> blocks;
  std::vector<Buffer> sent;
  const Work counting = run(*comm_, Collective::kAllToAll, options, [&](CallBuilder& call) {
    runtime::check_counted(input, output);
    blocks.emplace(input, output, row, size());
    if (is_on_host) sent = blocks->input_blocks();
    call.set_input(Blocks(&input.counts, 1));
    call.set_output(Blocks(&output.counts, 1));
  });
  if (!is_on_host) return comm_->run(blocks->make_call(), options);
  counting.wait();
  return run(*comm_, Collective::kAllToAll, options, [&](CallBuilder& call) {
    call.set_input(sent);
    call.set_output(blocks->output_blocks());
  });
}

Work Communicator::barrier(const CallOptions& options) {
  return run(*comm_, Collective::kBarrier, options, [](CallBuilder&) {});
}

Work Communicator::agree(std::string_view text, const CallOptions& options) {
  comm_->check_usable();
  // Records are JSON, whose readers keep 53 bits of a number.
  return comm_->run(
      {.signature = {.count = hash_text(text) >> 11, .root = runtime::Signature::kAgree},
       .rejection = std::string(text)},
      options);
}

Work Communicator::transfer(std::span<const Transfer> transfers, const CallOptions& options) {
  comm_->check_usable();
  if (transfers.empty()) return {};
  try {
    runtime::check_transfers(transfers, size());
  } catch (const Error& error) {
    fail(error.code(), comm_->members().place("a transfer"), ": ", error.what());
  }
  if (transfers[0].buffer.device != kHostMemory)
    comm_->device_calls().check_device(transfers[0].buffer.device);
  return comm_->run(std::vector(transfers.begin(), transfers.end()), options);
}

Work Communicator::send(const Buffer& buffer, int peer, int tag, const CallOptions& options) {
  return transfer(std::array{Transfer{Transfer::Direction::kSend, buffer, peer, tag}}, options);
}

Work Communicator::receive(const Buffer& buffer, int peer, int tag, const CallOptions& options) {
  return transfer(std::array{Transfer{Transfer::Direction::kReceive, buffer, peer, tag}}, options);
}

std::optional<Message> Communicator::try_probe(int peer, std::optional<int> tag) {
  comm_->check_usable();
  const Transfer probe{.direction = Transfer::Direction::kReceive,
                       .peer = peer,
                       .tag = tag.value_or(0),
                       .fit = Transfer::Fit::kProbe,
                       .any_tag = !tag};
  try {
    runtime::check_transfers({&probe, 1}, size());
  } catch (const Error& error) {
    fail(error.code(), comm_->members().place("a probe"), ": ", error.what());
  }
  std::optional<Message> message;
  runtime::Worker& worker = *comm_->worker();
  worker.engine().run([&] {
    worker.poll();
    message = runtime::find_message(comm_->state().context(), probe);
  });
  if (!message && error()) std::rethrow_exception(error());
  return message;
}

void Communicator::fuse(const std::function<void()>& calls) { comm_->device_calls().fuse(calls); }

void Communicator::reject(Collective collective, const std::string& reason) {
  run(*comm_, collective, {}, [&](CallBuilder&) { fail(ErrorCode::kInvalidArgument, reason); });
  fail(ErrorCode::kInternal, "ACCL bug: a rejected call ran");
}

std::optional<Communicator> Communicator::split(int color, int key, std::optional<Config> config) {
  comm_->check_usable();
  const runtime::Membership& parent = comm_->members();
  const std::uint64_t id = comm_->next_split_id(color);
  // Made before the exchange, after which a quicker rank's messages may arrive.
  std::unique_ptr<CommImpl> child;
  if (color >= 0) {
    if (!config) {
      config = parent.config();
      config->name = concat(name(), "/", color);
    }
    try {
      child = std::make_unique<CommImpl>(comm_->worker(), id, std::move(*config));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalidArgument) throw;
      reject(Collective::kAllGather, concat("split: ", error.what()));  // The others are waiting.
    }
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
  std::vector<runtime::PeerInfo> infos;
  infos.reserve(order.size());
  std::vector<int> peers;
  for (const auto& [ignored, peer] : order) {
    infos.push_back(parent.info(peer));
    peers.push_back(peer);
  }
  infos.front().profile = parent.info(0).profile;
  const auto place = std::ranges::find(order, std::pair(key, rank())) - order.begin();
  child->form(static_cast<int>(place), std::move(infos), comm_->gpu_index());
  return Communicator(std::move(child), std::move(peers));
}

UniqueId Communicator::derive_id(std::string_view job, int first_rank) const {
  if (first_rank < 0 || first_rank >= size()) {
    fail(ErrorCode::kInvalidArgument, "rank ", first_rank, " is not in a group of ", size());
  }
  const runtime::Membership& group = comm_->members();
  runtime::BootstrapId bootstrap_id = runtime::BootstrapId::served_by(
      group.info(first_rank), hash_text(job, group.id()), group.topology().host_count() > 1);
  bootstrap_id.for_gloo = comm_->worker()->is_for_gloo();
  return bootstrap_id.write();
}

void Communicator::attach_device(int device) {
  comm_->check_usable();
  comm_->attach(device);
}

bool Communicator::overlaps_calls() const { return comm_->device_calls().overlaps_calls(); }

std::size_t Communicator::gpu_memory_bytes() const {
  return comm_->device_calls().gpu_memory_bytes();
}

std::uint64_t Communicator::register_buffer(const Buffer& buffer) {
  comm_->check_usable();
  if (buffer.data == nullptr) {
    fail(ErrorCode::kInvalidArgument, comm_->members().place("register_buffer"),
         ": the buffer is null");
  }
  return comm_->device_calls().register_buffer(buffer);
}

void Communicator::deregister_buffer(std::uint64_t id) { comm_->deregister_buffer(id); }

std::vector<Candidate> Communicator::candidates(Collective collective, std::size_t block_bytes,
                                                bool on_device, DataType type, ReduceOp op) {
  comm_->check_usable();
  check_rule({.collective = collective});
  return comm_->candidates(collectives::Demand::of(collective, type, op, 0, on_device),
                           collective == Collective::kAllToAll ? 0 : block_bytes);
}

std::vector<Rule> Communicator::rules() const { return comm_->rules(); }

void Communicator::set_rules(std::vector<Rule> rules) {
  comm_->check_usable();
  try {
    if (rules.size() > kMostRules) {
      fail(ErrorCode::kInvalidArgument, "a group takes at most ", kMostRules, " rules");
    }
    for (const Rule& rule : rules) check_rule(rule);
  } catch (const Error& error) {
    reject(Collective::kAllGather, concat("set_rules: ", error.what()));
  }
  comm_->set_rules(std::move(rules));
}

ClusterShape Communicator::cluster_shape(int device) {
  comm_->check_usable();
  return comm_->shape(device);
}

void Communicator::synchronize() { comm_->synchronize(); }
std::exception_ptr Communicator::error() const { return comm_->error(); }

bool Communicator::failed() const { return comm_->status().failed(); }

std::vector<int> Communicator::ranks_at_fault() const {
  try {
    if (error()) std::rethrow_exception(error());
  } catch (const Error& failure) {
    return {failure.ranks().begin(), failure.ranks().end()};
  }
  return {};
}

void Communicator::abort(const std::string& reason) { comm_->state().abort(reason, true); }
void Communicator::close(const CloseOptions& options) { comm_->close(options); }

}  // namespace accl
