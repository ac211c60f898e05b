#include "runtime/core/call_sites.h"

#include <array>
#include <atomic>
#include <memory>

#include "base/numbers.h"

namespace accl {
namespace {

constexpr std::size_t kSiteSlots = 8192;
constexpr std::size_t kMostSiteProbes = 64;
constexpr std::size_t kMostSiteBytes = 600;

// A hash table that only grows. It takes no lock, so a forked child can go on with it.
std::array<std::atomic<const std::string*>, kSiteSlots> site_texts;
std::atomic<const CallSiteSource*> site_source;

}  // namespace

CallSite make_call_site(std::string_view text) {
  text = text.substr(0, kMostSiteBytes);
  const std::uint64_t hash = hash_text(text);
  for (std::size_t probe = 0; probe < kMostSiteProbes && !text.empty(); ++probe) {
    const std::size_t slot = (hash + probe) % kSiteSlots;
    const std::string* held = site_texts[slot];
    if (held == nullptr) {
      auto made = std::make_unique<const std::string>(text);
      if (site_texts[slot].compare_exchange_strong(held, made.get())) held = made.release();
    }
    if (*held == text) return static_cast<CallSite>(slot + 1);
  }
  return CallSite::kUnknown;
}

void set_call_site_source(const CallSiteSource& source) { site_source = &source; }

namespace runtime {

CallSite current_call_site() {
  const CallSiteSource* source = site_source;
  return source != nullptr ? source->current() : CallSite::kUnknown;
}

std::string_view text_of(CallSite site) {
  if (site == CallSite::kUnknown) return {};
  return *site_texts[static_cast<std::size_t>(site) - 1].load();
}

std::string where_is_main_thread() {
  const CallSiteSource* source = site_source;
  return source != nullptr ? source->main_thread().substr(0, kMostSiteBytes) : "";
}

std::string_view innermost_frames(std::string_view site, int count) {
  std::size_t end = 0;
  for (; count > 0 && end != std::string_view::npos; --count) {
    end = site.find(kBetweenFrames, end + 1);
  }
  return site.substr(0, end);
}

}  // namespace runtime
}  // namespace accl
