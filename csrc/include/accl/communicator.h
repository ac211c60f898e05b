#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "accl/call_site.h"
#include "accl/error.h"
#include "accl/export.h"
#include "accl/tuning.h"
#include "accl/types.h"
#include "accl/work.h"

namespace accl {

namespace runtime {
class CommImpl;
}

// Tells the ranks of a new group where to meet, and holds the token that admits them.
struct ACCL_API UniqueId {
  std::array<std::byte, 128> bytes{};

  // Opens a rendezvous server in this process, good for one group. Hand the id to every rank. Rank
  // 0's process is the one to call this, since errors blame rank 0 for a lost rendezvous server.
  static UniqueId create();

  // An id that every rank can work out alone, for launchers that offer no way to pass one round.
  // `job` must be the same on all ranks, and differ between groups. Rank 0 opens the rendezvous
  // server when it joins. If `host` is empty, all ranks are on this machine; otherwise they find
  // rank 0 at `host` and `port`.
  static UniqueId derive(std::string_view job, std::string_view host = {}, std::uint16_t port = 0);
};

struct Config {
  std::string name = "world";  // Names the group in messages.
  // How long start-up or a call may go without progress. ACCL_TIMEOUT, if set, overrides it.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  // Called about every 50 ms on a thread that is blocked in start-up or in a wait, with no lock
  // held. If it throws, the group is aborted and the exception reaches that thread's caller.
  std::function<void()> interrupt;
  // Called once when the group fails, under the rules of Work::then, and before any CUDA stream
  // is released onto the garbage that a failed call leaves. Not called for abort() or close().
  // `on_stream` says whether CUDA calls were pending, or are captured in a live graph. If not,
  // and a CUDA call that was being made at that moment then arrives, it is called a second time.
  std::function<void(const Error& error, bool on_stream)> on_failure;
  // Keeps the stream of a failed CUDA call blocked until this rank calls abort(), shrink() or
  // close(), so that no later work reads the call's output. A stream that stays blocked ends the
  // process: after 10 s, or after a minute if the program has been given the error. Turn this off
  // only in a program that checks for errors before it uses a result.
  bool holds_streams = true;
  // What `accl topo --setting` prints. Empty: ACCL_MACHINE, or else what CUDA reports.
  std::string machine;
  // If set, a stream that `holds_streams` keeps blocked does not end the process. This is called
  // instead, as `on_failure` is, after the timeout, or after ten minutes if that is unlimited.
  std::function<void()> on_held;
  // Whether it may stand for the job in the line that rank 0 prints under `accl run`.
  bool announces = true;
  // Each rank's number in the job, if the program knows them: see Communicator::global_ranks().
  // split(), shrink() and grow() take their parent's instead.
  std::vector<int> global_ranks = {};
};

struct CallOptions {
  // Host buffers: return at once instead of blocking. CUDA calls never wait for their end, and with
  // this, take no longer to enqueue for being large.
  bool async = false;
  // CUDA buffers: the CUstream that orders the call. Null is the legacy default stream.
  void* stream = nullptr;
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;  // Replaces Config::timeout.
  // Lets the blocks of an all_gather, gather or scatter differ in size. It must be the same on all
  // ranks. The call then runs as an all_to_all does, and follows that one's rules.
  bool uneven = false;
};

// One side of an all_to_all_counted: each rank's rows in turn, and then any that are not used.
struct Counted {
  Buffer data;
  Buffer counts;  // An int32 or int64 for each rank, on the data's device.
};

struct ShrinkOptions {
  // Exactly these ranks are left out. They make no call, and all others pass the same list. With no
  // list, the group is aborted, and whoever is lost is left out.
  std::optional<std::vector<int>> exclude = std::nullopt;
  // Without a list: the fewest ranks to go on with. 0 asks for a majority, the only number that
  // keeps both sides of a cut network from going on.
  int min_size = 0;
  // Without a list: how long a rank may be silent before it counts as lost.
  std::chrono::milliseconds patience = std::chrono::seconds(5);
  std::optional<Config> config = std::nullopt;  // By default, the old group's.
};

// The `wait` and `patience` of the first member that passes the id apply to all.
struct GrowOptions {
  // How long the newcomers may take to come. By default, the new group's timeout.
  std::optional<std::chrono::milliseconds> wait = std::nullopt;
  // Once they have come: how long a rank may be silent while the new group forms.
  std::chrono::milliseconds patience = std::chrono::seconds(5);
  // Replaces the old group's timeout, for a member that is late for the call or falls silent.
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;
  // By default, the old group's. Without a name, it is named after the old group.
  std::optional<Config> config = std::nullopt;
};

struct JoinOptions {
  // By default, newcomers follow the members in the order in which they came.
  std::optional<int> rank = std::nullopt;
  // Refuses a group that grows to another size.
  std::optional<int> size = std::nullopt;
  // How long to wait to be admitted. By default, the group's timeout.
  std::optional<std::chrono::milliseconds> wait = std::nullopt;
  // If another rank makes a grow fail, this one waits for the next, up to this many in all.
  int attempts = 3;
  // As Config::interrupt, but it is called only while this rank has not been admitted.
  std::function<void()> while_waiting = nullptr;
  Config config = {.name = ""};  // Without a name, it takes the members'.
};

struct CloseOptions {
  // A program that did not ask to close cannot catch an error. If a CUDA call has failed unseen,
  // the process then ends with status 1. At exit, peers also learn that the process's other groups
  // will make no more calls.
  enum class Occasion : std::uint8_t { kCall, kDestructor, kExit };

  Occasion occasion = Occasion::kCall;
  // The error with which the program is leaving, if there is one. Pending calls are then aborted
  // if they stand still for a second, since their peers may never match them.
  std::string failure;
};

// One block for each rank: either a buffer for each, or a single buffer of equal blocks.
using Blocks = std::span<const Buffer>;

inline constexpr int kAnySource = -1;

struct Transfer {
  enum class Direction : std::uint8_t { kSend, kReceive };

  Direction direction = Direction::kSend;
  Buffer buffer;
  int peer = 0;  // A host receive may name kAnySource.
  int tag = 0;
  Format format{};

  // The rest is for host receives.
  enum class Fit : std::uint8_t {
    kExact,
    kAtMost,      // The message may be shorter than the buffer.
    kNew,         // Message::data gets a message of any length. The buffer only gives the type.
    kNewAnyType,  // The same, for any type.
    kProbe,       // Waits for a message, and leaves it for a later receive.
  };
  Fit fit = Fit::kExact;
  bool any_tag = false;

  CallOrigin origin = {};  // The core fills it in.
};

// One rank's handle on a group of ranks.
//
// All ranks must make the same collective calls in the same order. A call's buffers are all in
// host memory or all on one GPU. Input and output may be the same memory (for all_gather,
// reduce_scatter, gather and scatter: this rank's block), but may not otherwise overlap.
//
// A bad argument throws kInvalidArgument before any data moves. If every rank's call was rejected,
// the group goes on. Any other error fails the group on all ranks for good: shrink it, or make
// a new one.
//
// Groups made on one thread, and those split from them, share a progress thread, connections and
// staging memory for host calls. Their CUDA calls run at once. Ranks that are threads of one
// process must each be made and called on a thread of their own.
class ACCL_API Communicator {
 public:
  // Blocks until all `size` ranks have joined.
  Communicator(const UniqueId& id, int rank, int size, Config config = {});
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();  // Closes the group, and prints what close() would throw.

  int rank() const;
  int size() const;
  const std::string& name() const;
  // Hosts are numbered from 0. Ranks on one host can map each other's memory.
  int host_of(int rank) const;
  // Each rank's number in the job, by which messages, records and metrics name it. Without
  // Config::global_ranks, a rank keeps its number from a larger group of its thread, or else from a
  // launcher of more ranks. If there is none, or they clash, they are 0 to size - 1.
  std::span<const int> global_ranks() const;

  Work all_reduce(const Buffer& input, const Buffer& output, Reduction reduction = {},
                  const CallOptions& options = {});
  Work all_gather(const Buffer& input, Blocks output, const CallOptions& options = {});
  Work reduce_scatter(Blocks input, const Buffer& output, Reduction reduction = {},
                      const CallOptions& options = {});
  // `input` is read on the root only.
  Work broadcast(const Buffer& input, const Buffer& output, int root,
                 const CallOptions& options = {});
  // `output` is used on the root only, in reduce and in gather.
  Work reduce(const Buffer& input, const Buffer& output, int root, Reduction reduction = {},
              const CallOptions& options = {});
  Work gather(const Buffer& input, Blocks output, int root, const CallOptions& options = {});
  // `input` is used on the root only.
  Work scatter(Blocks input, const Buffer& output, int root, const CallOptions& options = {});
  // Blocks may differ in size, and input blocks may overlap each other. In place needs each input
  // block to be exactly its output block.
  Work all_to_all(Blocks input, Blocks output, const CallOptions& options = {});
  // Sends rank r the next `input.counts[r]` rows of `row` elements, and fills in `output.counts`.
  // CUDA counts are read when the stream reaches the call, so each replay of a graph may have
  // others. If they do not fit the buffers, the group then fails. The four must not overlap. In
  // host memory it blocks until the counts have been exchanged.
  Work all_to_all_counted(const Counted& input, const Counted& output, std::size_t row = 1,
                          const CallOptions& options = {});
  // Meets the other ranks' host calls. It does not wait for CUDA calls: see synchronize().
  Work barrier(const CallOptions& options = {});
  // A barrier that fails the group unless all ranks pass the same text, which the error quotes, as
  // in "rank 2 called TEXT". Later host calls wait for it, so it can guard those whose own
  // signatures do not say all that ranks must agree on.
  Work agree(std::string_view text, const CallOptions& options = {});

  // Starts all the transfers together, so that their order cannot deadlock. Host transfers match
  // by peer and tag, in posting order; CUDA ones by peer, and tags that differ are an error.
  Work transfer(std::span<const Transfer> transfers, const CallOptions& options = {});
  Work send(const Buffer& buffer, int peer, int tag = 0, const CallOptions& options = {});
  Work receive(const Buffer& buffer, int peer, int tag = 0, const CallOptions& options = {});
  // The host message that a receive would take now, if there is one. No tag means any. With no
  // message, it throws if a rank has died, so that a loop around it ends.
  std::optional<Message> try_probe(int peer = kAnySource, std::optional<int> tag = {});

  // Runs `calls`, and launches the small CUDA collectives that it makes on this group together. It
  // must not wait for them, or use their stream. Other ranks may group theirs differently.
  void fuse(const std::function<void()>& calls);

  // For adapters that find a collective's arguments bad before they can make the call: takes the
  // call's place in the sequence, tells the other ranks, and throws kInvalidArgument.
  [[noreturn]] void reject(Collective collective, const std::string& reason);

  // A collective. Ranks with the same `color` form a group, ordered by `key` and then by rank.
  // A negative color joins none. The group inherits this one's Config unless given its own.
  std::optional<Communicator> split(int color, int key, std::optional<Config> config = {});
  // A collective of the ranks that stay, which keep their order. It works after a failure too. All
  // get the same group; if one of them is lost after they have agreed, that group has failed, and
  // can be shrunk in turn. A rank that a failed group's survivors have left out gets kAborted.
  Communicator shrink(const ShrinkOptions& options = {});
  // A collective, which makes a group of these ranks and `count` newcomers that call join().
  // Members keep their ranks and their connections, and this group stays usable. One member is
  // enough to pass the id, which a grow that succeeds uses up. If too few newcomers come, or one is
  // lost, all members get the same error and this group is still sound. If a rank is lost after
  // they have agreed, all get a group that has failed, as from shrink().
  Communicator grow(int count, const std::optional<UniqueId>& id, const GrowOptions& options = {});
  // Blocks until a group has admitted this rank by grow() with the same id.
  static Communicator join(const UniqueId& id, const JoinOptions& options = {});
  // A collective, which gives all members the number of newcomers that are waiting in join().
  int count_newcomers(const std::optional<UniqueId>& id,
                      std::optional<std::chrono::milliseconds> timeout = {});
  // For each rank, its rank in the group that this one was shrunk, split or grown from, if there is
  // one. Newcomers come after these.
  std::span<const int> parent_ranks() const { return parent_ranks_; }
  // An id for a new group of some of these ranks, in which `first_rank` will be rank 0. Each rank
  // works it out alone, so it serves after a failure too. `job` is as in UniqueId::derive.
  UniqueId derive_id(std::string_view job, int first_rank) const;

  // A collective, in which ranks find out which of their GPUs can reach each other. Without it, the
  // first CUDA collective blocks to do that. A rank that has no GPU passes kHostMemory. One with
  // peer access can use no other GPU afterwards.
  void attach_device(int device);
  // Whether it pays to put consecutive large CUDA collectives on two streams in turn: the next then
  // begins while this one ends, unless they share memory. False until the group is attached.
  bool overlaps_calls() const;
  // The GPU memory that this rank has allocated for the group: none without peer access.
  std::size_t gpu_memory_bytes() const;

  // Lets other ranks' kernels read and write a CUDA buffer in place, in large all_reduce,
  // all_gather and reduce_scatter calls for which every rank has registered both its buffers. It is
  // local and only a hint: other calls, host memory, and buffers beyond a group's first 48 work as
  // before.
  std::uint64_t register_buffer(const Buffer& buffer);
  // Waits for pending calls. Call it before freeing the buffer, and after any graph's last replay.
  void deregister_buffer(std::uint64_t id);

  // The algorithms that may serve a call: the default first, then the rest by modelled time. It is
  // local, and the same on all ranks. For CUDA calls the group must have been attached.
  std::vector<Candidate> candidates(Collective collective, std::size_t block_bytes, bool on_device,
                                    DataType type = DataType::kFloat32,
                                    ReduceOp op = ReduceOp::kSum);
  // At first the profile's, whose rules for CUDA calls join them when the group is attached.
  std::vector<Rule> rules() const;
  // A blocking collective, which replaces what rules() lists. Calls made or captured before it do
  // not change. If ranks pass different rules, all get kMismatch and go on with the old ones.
  void set_rules(std::vector<Rule> rules);
  // What a profile knows this group by. With a device it is a collective, and attaches the group.
  ClusterShape cluster_shape(int device = kHostMemory);

  // Blocks until every call made so far, CUDA ones too, has completed; throws the group's error.
  void synchronize();
  // Null while the group is sound. An idle group fails now if one of its ranks has died.
  std::exception_ptr error() const;
  // Whether it has failed. Unlike error(), it does not count as having seen the error.
  bool failed() const;
  // That error's Error::ranks().
  std::vector<int> ranks_at_fault() const;
  // Fails the group on all ranks and ends every wait. May be called from any thread.
  void abort(const std::string& reason = {});
  // Finishes this rank's pending collectives and sends, cancels its host receives, and leaves. It
  // does not wait for other ranks to close. Later calls are errors. Once it has left, it throws the
  // error of a failed collective, send or CUDA call, unless the program has already been given it.
  void close(const CloseOptions& options = {});

 private:
  Communicator(std::unique_ptr<runtime::CommImpl> comm, std::vector<int> parent_ranks);

  std::unique_ptr<runtime::CommImpl> comm_;
  std::vector<int> parent_ranks_;
};

}  // namespace accl
