#include "plan/plan.h"

#include <algorithm>
#include <bit>

#include "base/types.h"

namespace accl::plan {
namespace {

template <typename Visit>
void for_each_place(Plan& plan, const Visit& visit) {
  for (Step& step : plan.steps) visit(step.target);
  std::ranges::for_each(plan.sources, visit);
}

}  // namespace

double divisor_of(Division division, int ranks) {
  const double power = std::bit_ceil(static_cast<unsigned>(ranks));
  switch (division) {
    case Division::kWhole:
      return ranks;
    case Division::kEarly:
      return power;
    case Division::kLate:
      return ranks / power;
    case Division::kNone:
      break;
  }
  return 1;
}

bool kernels_reduce(DataType type, ReduceOp op) {
  switch (kind_of(type)) {
    case TypeKind::kInteger:
      return op != ReduceOp::kAverage && size_of(type) != 2;
    case TypeKind::kFloat:
      return size_of(type) > 1;
    case TypeKind::kComplex:
      return op != ReduceOp::kProduct;
    case TypeKind::kBool:
      break;
  }
  return false;
}

Plan moved_to_kernel(Plan plan) {
  for (Step& step : plan.steps) step.engine = Engine::kKernel;
  for_each_place(plan, [](Ref& ref) {
    if (ref.space == Space::kSlot) ref.space = Space::kGpuSlot;
  });
  plan.in_kernel = true;
  return plan;
}

Plan moved_to_cpu(Plan plan) {
  for (Step& step : plan.steps) {
    if (step.engine != Engine::kNetwork) step.engine = Engine::kCpu;
  }
  const int first = plan.in_kernel ? 0 : plan.cells;
  for_each_place(plan, [&](Ref& ref) {
    if (ref.space == Space::kGpuSlot) ref = {Space::kSlot, ref.index, first + ref.chunk};
  });
  plan.cells += first;
  plan.in_kernel = false;
  return plan;
}

}  // namespace accl::plan
