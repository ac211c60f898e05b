#pragma once

#include <map>
#include <mutex>

#include "abi.h"
#include "accl/types.h"

namespace accl::nccl {

// Refuses a value that NCCL does not define.
DataType core_type(Type type);
// One element in host memory, as a premultiplied sum's factor.
Factor factor_at(const void* scalar, DataType type);

struct Fold {
  Reduction reduction;
  const void* late_factor = nullptr;  // Where to read the factor once the stream reaches the call.
};

// The reduction ops that one communicator knows.
class Ops {
 public:
  Op create(const void* scalar, DataType type, Residence residence);
  void destroy(Op op);
  Fold find(Op op, DataType type) const;

 private:
  struct Created {
    DataType type;
    Fold fold;
  };

  mutable std::mutex mutex_;
  std::map<Op, Created> created_;
};

}  // namespace accl::nccl
