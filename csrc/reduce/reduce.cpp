#include "reduce/reduce.h"

#include <cmath>

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

#include "base/error.h"
#include "base/types.h"
#include "reduce/kernel.h"
#include "reduce/simd.h"

namespace accl::reduce {
namespace {

// Rounds to nearest and keeps denormals while it lives, whatever the calling thread has chosen:
// torch.set_flush_denormal and any library built with -ffast-math change that.
class StandardFloatMode {
 public:
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

#ifdef __x86_64__
  StandardFloatMode() {
    if (differs()) _mm_setcsr(kStandard);
  }
  ~StandardFloatMode() {
    if (differs()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kStandard = 0x1F80;
  static constexpr unsigned kExceptionFlags = 0x3F;

  bool differs() const { return (saved_ & ~kExceptionFlags) != kStandard; }

  unsigned saved_ = _mm_getcsr();
#else
  StandardFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

const KernelTable& kernels([[maybe_unused]] Simd simd) {
#ifdef __x86_64__
  if (simd == Simd::kAvx512) return kAvx512Kernels;
  if (simd == Simd::kAvx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

Kernel find_kernel(Simd simd, DataType type, ReduceOp op) {
  require(static_cast<int>(op) < kReduceOpCount, "the op is a ReduceOp");
  return kernels(simd).at[static_cast<int>(type)][static_cast<int>(op)];
}

[[noreturn]] void fail_meaningless(DataType type, ReduceOp op) {
  fail(ErrorCode::kInvalidArgument, name_of(op), " has no meaning for ", name_of(type));
}

}  // namespace

std::uint64_t wrapped(Factor factor) {
  if (factor != std::trunc(factor) || factor < -0x1p63 || factor >= 0x1p64) {
    fail(ErrorCode::kInvalidArgument,
         "the factor for integers must be a whole number that fits in 64 bits, not ", factor);
  }
  const auto magnitude = static_cast<std::uint64_t>(std::fabs(factor));
  return factor < 0 ? 0 - magnitude : magnitude;
}

std::string_view simd_name() { return name_of(chosen_simd()); }

void combine(const Job& job, Simd simd) {
  require(!job.inputs.empty(), "a reduction has an input");
  Task task{job.inputs.data(), job.inputs.size(), job.output, job.count * size_of(job.type)};
  if (job.op == ReduceOp::kAverage && job.divisor != 1.0) {
    task.finish = Finish::kDivide;
    task.real_operand = job.divisor;
  }
  const StandardFloatMode mode;
  if (job.from != Compression::kNone || job.to != Compression::kNone) {
    const Kernel narrow =
        kernels(simd).narrow[static_cast<int>(job.from)][static_cast<int>(job.to)];
    require(narrow != nullptr && job.type == DataType::kFloat32, "float32 has one narrow form");
    task.error = job.error;
    task.stale_above = job.stale_above;
    narrow(task);
  } else if (const Kernel kernel = find_kernel(simd, job.type, job.op)) {
    kernel(task);
  } else if (!supports(job.type, job.op)) {
    fail_meaningless(job.type, job.op);
  } else if (job.op == ReduceOp::kAverage) {
    require(job.divisor >= 1 && job.divisor < 0x1p63, "an average's divisor counts its inputs");
    average_integers(job.type, task, static_cast<std::int64_t>(job.divisor), job.wraps);
  } else {
    multiply_complex(job.type, task);
  }
}

void scale(DataType type, const std::byte* input, std::byte* output, std::size_t count,
           Factor factor, Simd simd) {
  Task task{
      &input, 1, output, count * size_of(type), Finish::kMultiply, static_cast<double>(factor)};
  const Kernel kernel = find_kernel(simd, type, ReduceOp::kPremulSum);
  if (kernel == nullptr) fail_meaningless(type, ReduceOp::kPremulSum);
  if (kind_of(type) == TypeKind::kInteger) task.integer_operand = wrapped(factor);
  const StandardFloatMode mode;
  kernel(task);
}

void combine(const Job& job) { combine(job, chosen_simd()); }

void scale(DataType type, const std::byte* input, std::byte* output, std::size_t count,
           Factor factor) {
  scale(type, input, output, count, factor, chosen_simd());
}

}  // namespace accl::reduce
