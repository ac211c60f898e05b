// The part of Backend that makes a smaller group of its ranks.

#include <utility>

#include "backend.h"

namespace accl::torch_adapter {
namespace {

constexpr int kShrinkAborts = 1;  // Torch's SHRINK_ABORT.

GroupConfig shrunk(GroupConfig config) {
  config.name += "/shrunk";
  return config;
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> Backend::shrink(
    const std::vector<std::int64_t>& ranks_to_exclude, int shrink_flags,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts_override) {
  ShrinkOptions options;
  options.exclude.emplace(ranks_to_exclude.begin(), ranks_to_exclude.end());
  if ((shrink_flags & kShrinkAborts) != 0) abort();
  return shrink_with(std::move(options),
                     opts_override ? opts_override->timeout : options_->timeout);
}

c10::intrusive_ptr<Backend> Backend::shrink_to_survivors(int min_size,
                                                         std::chrono::milliseconds patience) {
  return shrink_with({.min_size = min_size, .patience = patience}, options_->timeout);
}

c10::intrusive_ptr<Backend> Backend::shrink_with(ShrinkOptions options,
                                                 std::chrono::milliseconds timeout) {
  GroupConfig config = shrunk(group_->config());
  config.timeout = timeout;
  options.config = config.for_core();
  const auto result = c10::make_intrusive<Backend>(
      with_torch_errors([&] { return communicator().shrink(options); }), std::move(config));
  try {
    if (attached_) result->eagerConnectSingleDevice(*attached_);
  } catch (const c10::DistBackendError&) {
    // All ranks must return the same group, even one that has failed at once.
    if (!result->communicator().error()) throw;
  }
  return result;
}

c10::intrusive_ptr<Backend> Backend::shrink_like(Backend& model) {
  GroupConfig config = shrunk(group_->config());
  std::optional<Communicator> twin =
      with_torch_errors([&] { return model.communicator().split(0, 0, config.for_core()); });
  return c10::make_intrusive<Backend>(std::move(twin.value()), std::move(config));
}

}  // namespace accl::torch_adapter
