#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "runtime/device/transfer_slices.h"
#include "transport/core/messenger.h"

namespace accl::runtime {

// The message that carries one piece of a CUDA transfer.
struct PieceMessage {
  transport::Request request;
  std::vector<std::byte> spill;  // Stands in for the piece's cell, unless it is empty.
};

// Keeps a late peer from holding up the other transfers of a CUDA batch, for which it may itself be
// waiting.
//
// A slice has a piece for every peer, and the stream takes slices in order. So once a batch has
// stalled, pieces that block a slot, or that have no slot yet, wait in ordinary memory instead.
// Pieces whose cells are on the GPU cannot: the CPU does not reach them.
class SpillBuffer {
 public:
  using Piece = DeviceTransfers::Piece;
  using Post = std::function<void(transport::Request&, const Transfer&, std::span<std::byte>)>;

  explicit SpillBuffer(const DeviceTransfers& batch) : batch_(batch) {}

  // Each of the next three returns whether anything moved.

  // Takes the late peers' messages out of the oldest slice, if others have pieces from `next_slice`
  // on. While `stalled`, a peer that has not asked for its piece counts as late.
  bool spill(std::span<const Piece> pieces, std::span<std::unique_ptr<PieceMessage>> messages,
             std::uint32_t next_slice, bool stalled);
  // Frees what has been sent.
  bool sweep();
  // Posts a receive for each peer's next piece from `next_slice` on, once its last has come.
  bool read_ahead(std::uint32_t next_slice, const Post& post);

  // The peer's oldest receive that was posted ahead, or null.
  std::unique_ptr<PieceMessage> take(int peer);
  bool has_unsent() const { return !unsent_.empty(); }
  // Looks at every send, and at each peer's newest receive.
  void for_each(const std::function<void(const transport::Request&)>& visit) const;

 private:
  struct Unsent {
    int peer;
    std::unique_ptr<PieceMessage> message;
  };
  struct Ahead {
    std::deque<std::unique_ptr<PieceMessage>> messages;
    std::uint32_t slice = 0;  // The first that has not been looked at.
  };

  const DeviceTransfers& batch_;
  std::set<int> late_;
  std::list<Unsent> unsent_;
  std::map<int, Ahead> ahead_;
};

}  // namespace accl::runtime
