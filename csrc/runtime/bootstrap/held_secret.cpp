#include "runtime/bootstrap/held_secret.h"

#include <mutex>
#include <ranges>
#include <vector>

#include "base/error.h"
#include "base/per_process.h"

namespace accl::runtime {
namespace {

struct HeldSecrets {
  std::mutex mutex;
  std::vector<std::weak_ptr<const transport::Trust>> all;
};

transport::Trust latest_held() {
  auto& held = per_process<HeldSecrets>();
  const std::scoped_lock lock(held.mutex);
  for (const auto& one : std::views::reverse(held.all)) {
    if (const auto trust = one.lock()) return *trust;
  }
  return {};
}

}  // namespace

std::shared_ptr<const transport::Trust> hold_secret(const transport::Trust& trust) {
  if (!trust.has_secret()) return nullptr;
  auto copy = std::make_shared<const transport::Trust>(trust);
  auto& held = per_process<HeldSecrets>();
  const std::scoped_lock lock(held.mutex);
  std::erase_if(held.all, [](const auto& one) { return one.expired(); });
  held.all.push_back(copy);
  return copy;
}

transport::Trust trust_for_new_group() {
  return transport::Trust::from_settings().or_secret_of(latest_held());
}

transport::Trust trust_for_rendezvous() {
  transport::Trust held = latest_held();
  try {
    return transport::Trust::from_secret_setting().or_secret_of(held);
  } catch (const Error&) {
    if (!held.has_secret()) throw;
    return held;
  }
}

}  // namespace accl::runtime
