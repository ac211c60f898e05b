#include <algorithm>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>

#include "arguments.h"
#include "backend.h"

namespace accl::torch_adapter {

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return post({Transfer::Direction::kSend, tensors, peer, tag});
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return post({Transfer::Direction::kReceive, tensors, peer, tag});
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return post({Transfer::Direction::kReceive, tensors, std::nullopt, tag});
}

WorkPtr Backend::post(TensorTransfer transfer) {
  if (coalescing()) {
    // Checked only in endCoalescing, so that a batch with a bad transfer starts none.
    batch_.transfers.push_back(std::move(transfer));
    if (!batch_.stand_in && c10d::allow_inflight_collective_as_graph_input()) {
      batch_.stand_in = c10::make_intrusive<StandInWork>(rank_, c10d::OpType::COALESCED);
    }
    return batch_.stand_in;
  }
  auto type = transfer.peer ? c10d::OpType::RECV : c10d::OpType::RECVANYSOURCE;
  if (transfer.direction == Transfer::Direction::kSend) type = c10d::OpType::SEND;
  return start({std::move(transfer)}, type);
}

c10::intrusive_ptr<TorchWork> Backend::start(const std::vector<TensorTransfer>& transfers,
                                             c10d::OpType type) {
  const int shown = transfers.size() == 1 ? transfers.front().peer.value_or(kAnySource) : rank_;
  const std::shared_ptr<Group> group = group_.hold();
  Call call(*group, /*async=*/true, c10d::kUnsetTimeout,
            {*this, options_->global_ranks_in_group, type, std::nullopt, ++transfers_, shown});
  if (type != c10d::OpType::COALESCED) call.is_with(shown);
  std::vector<Transfer> converted;
  Tensors results;
  try {
    for (const auto& [direction, tensors, peer, tag] : transfers) {
      // The core would take -1 to mean any source.
      TORCH_CHECK(!peer || (*peer >= 0 && *peer < size_), "peer ", *peer,
                  " is out of range for a group of ", size_, " ranks");
      const at::Tensor& tensor = results.emplace_back(only(tensors));
      const bool sends = direction == Transfer::Direction::kSend;
      converted.push_back({direction, sends ? call.input(tensor) : call.output(tensor),
                           peer.value_or(kAnySource), tag});
    }
  } catch (const c10::Error& error) {
    throw_backend_error(c10::str("send or receive on rank ", communicator().global_ranks()[rank_],
                                 " in group \"", communicator().name(),
                                 "\": ", error.what_without_backtrace()));
  }
  return with_torch_errors([&] {
    call.add(communicator().transfer(converted, call.options()));
    return call.finish(type, results);
  });
}

void Backend::startCoalescing() {
  std::thread::id nobody;
  if (batch_owner_.compare_exchange_strong(nobody, std::this_thread::get_id())) return;
  throw_backend_error("the group is already coalescing; a batch must end before the next starts");
}

WorkPtr Backend::endCoalescing() {
  if (!coalescing()) throw_backend_error("this thread has not started coalescing");
  auto [transfers, parts, stand_in] = std::exchange(batch_, {});
  batch_owner_ = std::thread::id();

  // The core takes one device at a time. Host transfers go first, since they never block.
  const auto on_host = [](const TensorTransfer& transfer) {
    return transfer.tensors.empty() || !transfer.tensors.front().is_cuda();
  };
  const auto cuda = std::stable_partition(transfers.begin(), transfers.end(), on_host);
  for (const auto& some :
       {std::vector(transfers.begin(), cuda), std::vector(cuda, transfers.end())}) {
    if (!some.empty()) parts.push_back(start(some, c10d::OpType::COALESCED));
  }
  if (parts.size() != 1) parts = {c10::make_intrusive<BatchWork>(rank_, std::move(parts))};
  if (stand_in) stand_in->stand_for(parts.front());
  return parts.front();
}

}  // namespace accl::torch_adapter
