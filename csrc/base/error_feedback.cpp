#include "accl/error_feedback.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"

namespace accl {

ErrorFeedback::ErrorFeedback(std::size_t count)
    // NOLINTNEXTLINE(*-no-malloc): unlike new, it leaves fresh pages untouched.
    : values_(static_cast<float*>(std::calloc(std::max<std::size_t>(count, 1), sizeof(float))),
              std::free),
      count_(count) {
  if (!values_) fail(ErrorCode::kSystem, "no memory for the error of ", count, " elements");
}

}  // namespace accl
