#pragma once

#include <array>
#include <cstddef>

#include "rank.h"

namespace accl::test {

inline constexpr std::array kDataCollectives{Collective::kAllReduce,     Collective::kAllGather,
                                             Collective::kReduceScatter, Collective::kBroadcast,
                                             Collective::kReduce,        Collective::kGather,
                                             Collective::kScatter,       Collective::kAllToAll};

struct CallShape {
  Collective collective = Collective::kAllReduce;
  std::size_t count = 0;  // Of a block.
  int root = 0;
  bool in_place = false;
  std::size_t misalignment = 0;
};

// A collective on int32 that knows its result. Each `round` has other inputs.
class CheckedCall {
 public:
  CheckedCall(Rank& me, const CallShape& shape);

  void write_input(int round, CUstream stream);
  Work enqueue(CUstream stream) const;
  void fetch_output(CUstream stream) const { output_->fetch(stream); }
  // Once the stream has run.
  void check(int round) const;

  Array& input() const { return *input_; }
  Array& output() const { return *output_; }

 private:
  Rank& me_;
  CallShape shape_;
  Array* input_ = nullptr;
  Array* output_ = nullptr;
};

// Enqueues all the calls with no wait in between, and then checks them.
void run_and_check(Rank& me, std::span<CheckedCall> calls, int round = 0);

}  // namespace accl::test
