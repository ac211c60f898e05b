#pragma once

#include "lone_kernel.cuh"
#include "mailbox_kernel.h"
#include "relay_kernel.cuh"

// See mailbox_kernel.h.
namespace accl::cuda {

// A flow's end of its mailbox, for the first of its threads. Each read here crosses the bus, so
// those that do not depend on each other are asked for together.
class MailboxKeeper {
 public:
  __device__ MailboxKeeper(const MailboxArguments& arguments, const MailboxFlow& flow)
      : arguments_(arguments),
        flow_(flow),
        mailbox_(*reinterpret_cast<Mailbox*>(flow.mailbox)),
        own_(flow.sends ? mailbox_.sender : mailbox_.receiver) {}

  __device__ void begin() {
    if (flow_.awaited_turn != 0)
      await([&] { return load_acquire(own_.turn, false) >= flow_.awaited_turn; });
    const uint4 progress = load_fresh(reinterpret_cast<std::uint64_t>(&own_));
    health_ = static_cast<const volatile MailboxEnd&>(own_).health;
    if (flow_.sends) read_up_to_ = load_acquire(mailbox_.receiver.progress.position, false);
    record_.end = reinterpret<MailProgress>(progress).position;
    records_ = reinterpret<MailProgress>(progress).records;
  }

  // Returns where the data may now be written or read, or zero after an abort.
  __device__ std::uint64_t open(const MailboxTransfer& transfer) {
    record_ = MailRecord::at(record_.end, transfer.bytes);
    const auto is_ready = [&] {
      // A sender of something else never writes this stamp. The CPU finds out why, and aborts.
      if (!flow_.sends) return load_acquire(stamp(), false) == record_.stamp(transfer.signature);
      return record_.fits(read_up_to_ = load_acquire(mailbox_.receiver.progress.position, false));
    };
    if (health_ != 0 || !flow_.sends || !record_.fits(read_up_to_)) await(is_ready);
    return health_ == 0 ? flow_.mailbox + record_.offset + kStampBytes : 0;
  }

  __device__ void close(const MailboxTransfer& transfer) {
    if (flow_.sends) store_release(stamp(), record_.stamp(transfer.signature), false);
    store_line(reinterpret_cast<std::uint64_t>(&own_),
               reinterpret<uint4>(MailProgress{record_.end, ++records_}));
  }

 private:
  __device__ std::uint64_t& stamp() const {
    return *reinterpret_cast<std::uint64_t*>(flow_.mailbox + record_.offset);
  }

  // After a failure, what is to be sent may be garbage that an earlier call has left.
  template <typename Ready>
  __device__ void await(const Ready& ready) {
    spin_until(arguments_, false, [&] {
      health_ = static_cast<const volatile MailboxEnd&>(own_).health;
      return (ready() && health_ == 0) || health_ == kGroupIsGivenUp;
    });
  }

  const MailboxArguments& arguments_;
  const MailboxFlow& flow_;
  Mailbox& mailbox_;
  MailboxEnd& own_;
  MailRecord record_{};
  std::uint64_t records_ = 0;
  std::uint64_t health_ = 0;
  std::uint64_t read_up_to_ = 0;
};

__device__ __forceinline__ void run_flow(const MailboxArguments& arguments, const MailboxFlow& flow,
                                         const CopyWarps& warps, std::uint64_t& shared_data) {
  MailboxKeeper keeper(arguments, flow);
  if (warps.thread == 0) keeper.begin();
  for (unsigned index = flow.first; index < flow.end; ++index) {
    const MailboxTransfer& transfer = arguments.transfers[index];
    if (warps.thread == 0) shared_data = keeper.open(transfer);
    warps.meet();
    const std::uint64_t data = shared_data;
    if (data == 0) return;
    copy_bytes({flow.sends ? data : transfer.address, flow.sends ? transfer.address : data,
                transfer.bytes},
               warps.thread, warps.threads);
    warps.meet();
    if (warps.thread == 0) keeper.close(transfer);
  }
}

// Each flow has its own warps, so that a late peer holds up no other.
extern "C" __global__ void __launch_bounds__(kMailboxThreads)
    accl_mailbox(const __grid_constant__ MailboxArguments arguments) {
  __shared__ std::uint64_t data[kMostMailboxFlows];
  const unsigned flow = threadIdx.x / arguments.flow_threads;
  const bool logs = threadIdx.x == blockDim.x - 1;
  std::uint32_t logged = 0;
  if (flow < arguments.flow_count) {
    run_flow(arguments, arguments.flows[flow],
             {threadIdx.x % arguments.flow_threads, arguments.flow_threads, 1 + flow}, data[flow]);
  } else if (logs) {
    logged = state_of(arguments).logged;
    log_start(arguments, logged);
  }
  __syncthreads();
  if (logs) log_end(arguments, logged);
}

}  // namespace accl::cuda
