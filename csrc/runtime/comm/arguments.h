#pragma once

#include <span>
#include <string_view>

#include "accl/communicator.h"
#include "runtime/core/call.h"

namespace accl::runtime {

// Checks a collective's arguments as they are added, and builds its Call. Every method throws
// kInvalidArgument with the cause.
class CallBuilder {
 public:
  CallBuilder(Collective collective, int rank, int size);

  // Comes before the buffers of an all_gather, gather or scatter.
  void set_uneven(bool uneven) { call_.signature.as_all_to_all = uneven ? 1 : 0; }
  void set_root(int root);
  // Comes after the buffers.
  void set_reduction(const Reduction& reduction);
  // The first buffer that is given sets the type, the device and a block's size.
  void set_input(const Buffer& buffer) { call_.input = single(buffer, "input"); }
  void set_output(const Buffer& buffer) { call_.output = single(buffer, "output"); }
  void set_input(Blocks blocks) { call_.input = per_rank(blocks, "input"); }
  void set_output(Blocks blocks) { call_.output = per_rank(blocks, "output"); }

  Call& finish();

 private:
  void adopt(const Buffer& buffer, std::string_view role);
  void match_count(std::size_t count, std::string_view role);
  BlockList single(const Buffer& buffer, std::string_view role);
  BlockList per_rank(Blocks blocks, std::string_view role);
  void spread_blocks();
  void check_overlap();
  void balance_blocks();

  int rank_;
  int size_;
  Call call_;
  bool has_type_ = false;
  bool has_count_ = false;
  int input_blocks_ = 0;
  int output_blocks_ = 0;
};

// What CountedBlocks does not check itself: that these are buffers of one call, and apart.
void check_counted(const Counted& input, const Counted& output);
void check_transfers(std::span<const Transfer> transfers, int size);

}  // namespace accl::runtime
