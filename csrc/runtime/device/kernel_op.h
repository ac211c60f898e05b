#pragma once

#include <cstdint>
#include <optional>

#include "runtime/core/operation.h"
#include "runtime/exec/agreement.h"

namespace accl::runtime {

// The CPU's side of a collective that kernels run. It numbers the call and checks its signature, so
// that Watchdog can explain a kernel that waits in vain.
//
// With no `rounds` it only follows one kernel. Otherwise the stream runs that many kernels, and
// after each, waits until this host's ranks have all run theirs. Of the calls that one kernel runs,
// only the last awaits it.
class KernelOp final : public Operation {
 public:
  KernelOp(ExecContext& context, cuda::KernelLog log, Call call, std::uint32_t rounds,
           bool awaits_kernel = true);

  bool advance() override;
  std::vector<int> needed() const override;
  Awaited awaited() const override;
  std::string describe() const override;
  const Call* call() const override { return &call_; }

 private:
  bool has_retired(int rank) const;
  bool has_run(int rank) const;
  bool advance_rounds();

  ExecContext& context_;
  cuda::KernelLog log_;
  Call call_;
  std::uint32_t rounds_;
  bool awaits_kernel_;
  std::optional<Agreement> agreement_;
  std::uint32_t run_ = 0;
};

}  // namespace accl::runtime
