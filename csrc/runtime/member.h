#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "accl/communicator.h"
#include "collectives/selector.h"
#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/pacer.h"

namespace accl::runtime {

// The callers' side of a group: it picks each call's plan, and hands the call to the driver and,
// for CUDA buffers, to the stream.
class Member {
 public:
  // From here on, the group's early messages are kept.
  Member(std::shared_ptr<Endpoint> endpoint, std::uint64_t id, Config config);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  void form(int rank, std::vector<Card> cards);

  Group& group() const { return *group_; }
  const std::shared_ptr<Endpoint>& endpoint() const { return endpoint_; }
  // The same on all ranks, for the same split.
  std::uint64_t next_split_id(int color) { return hash_of(group_->id(), ++splits_, color); }

  // Throws if the group is closed or has failed, or if this process is a forked child.
  void check_usable() const;
  // Throws kUnsupported or kInvalidArgument unless calls can use this CUDA device.
  void check_device(int device);

  Work run(Call call, const CallOptions& options);
  Work run(std::vector<Transfer> transfers, const CallOptions& options);
  void synchronize();
  void close();

 private:
  std::chrono::milliseconds timeout_of(const CallOptions& options) const;
  Work run_inline(std::unique_ptr<Operation> operation);
  Work run_on_host(std::unique_ptr<Operation> operation, bool async);
  Work run_on_device(int device, void* stream, cuda::Program program, DeviceJob job, bool paced);
  void prepare(cuda::Feeder& feeder);
  bool shares_gpu_with_process(std::uint64_t gpu) const;
  void drain(bool closing);

  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<Group> group_;
  bool timeout_is_set_ = false;  // By ACCL_TIMEOUT, which overrides each call's.
  std::mutex mutex_;
  std::shared_ptr<collectives::Selector> selector_;
  std::unique_ptr<Pacer> pacer_;
  std::atomic<int> checked_device_{kHostMemory};
  bool pinned_ = false;
  std::uint64_t splits_ = 0;
  std::atomic<bool> closed_{false};
};

}  // namespace accl::runtime
