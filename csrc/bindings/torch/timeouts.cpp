#include "timeouts.h"

#include <algorithm>

namespace accl::torch_adapter {

void Timeouts::extend(Duration extra) {
  const std::lock_guard lock(mutex_);
  extensions_.push_back({extra});
  is_extended_ = true;
}

Timeouts::Duration Timeouts::for_call(Duration requested) {
  Duration timeout = requested.count() > 0 ? requested : timeout_.load();
  if (!is_extended_) return timeout;
  const std::lock_guard lock(mutex_);
  std::erase_if(extensions_, [](const Extension& one) { return one.first && one.first->done(); });
  is_extended_ = !extensions_.empty();
  for (Extension& extension : extensions_) {
    extension.is_taken = true;
    timeout += std::min(extension.extra, Duration::max() - timeout);
  }
  return timeout;
}

void Timeouts::note_call(const Work& work) {
  if (!is_extended_) return;
  const std::lock_guard lock(mutex_);
  for (Extension& extension : extensions_) {
    if (extension.is_taken && !extension.first) extension.first = work;
  }
}

}  // namespace accl::torch_adapter
