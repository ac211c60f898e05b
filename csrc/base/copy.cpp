#include "base/copy.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "base/numbers.h"

namespace accl {

#ifdef __x86_64__
namespace {

constexpr std::size_t kLine = 64;
constexpr std::size_t kLeastStreamed = 2 * kKiB;

void copy_around_caches(std::byte* target, const std::byte* source, std::size_t bytes) {
  const std::size_t head = std::min(bytes, -reinterpret_cast<std::uintptr_t>(target) % kLine);
  std::memcpy(target, source, head);
  std::size_t at = head;
  for (; at + kLine <= bytes; at += kLine) {
    // All loads first. On Intel's CPUs, a load waits for a streamed store to the same place in
    // another page. Taking turns is twenty times slower from a slot to a large array from malloc.
    const auto* from = reinterpret_cast<const __m128i*>(source + at);
    const __m128i first = _mm_loadu_si128(from);
    const __m128i second = _mm_loadu_si128(from + 1);
    const __m128i third = _mm_loadu_si128(from + 2);
    const __m128i fourth = _mm_loadu_si128(from + 3);
    auto* to = reinterpret_cast<__m128i*>(target + at);
    _mm_stream_si128(to, first);
    _mm_stream_si128(to + 1, second);
    _mm_stream_si128(to + 2, third);
    _mm_stream_si128(to + 3, fourth);
  }
  _mm_sfence();
  std::memcpy(target + at, source + at, bytes - at);
}

// The CPU fetches only so far ahead in each run of addresses, so four runs keep more lines coming.
void copy_in_quarters(std::byte* target, const std::byte* source, std::size_t bytes) {
  constexpr std::size_t kStep = 2 * kLine;
  const std::size_t quarter = round_down(bytes / 4, kStep);
  for (std::size_t within = 0; within < quarter; within += kStep) {
    for (std::size_t at = within; at < 4 * quarter; at += quarter) {
      std::memcpy(target + at, source + at, kStep);
    }
  }
  copy_bytes(target + (4 * quarter), source + (4 * quarter), bytes - (4 * quarter));
}

enum class Method : std::uint8_t { kPlain, kInQuarters, kAroundCaches };

// Each period starts by timing a few copies of each kind.
class Trial {
 public:
  bool is_timing() const { return turn_ < kMethods * kTimed; }
  Method method() const { return is_timing() ? static_cast<Method>(turn_ / kTimed) : best_; }

  void record(std::size_t bytes, Clock::duration time) {
    Score& score = scores_[turn_ / kTimed];
    score.bytes += static_cast<double>(bytes);
    score.seconds += to_seconds(time);
  }

  void next() {
    if (++turn_ == kMethods * kTimed) {
      // Streaming also slows the reader, which the writer's clock does not show.
      const std::array costs{scores_[0].cost(), scores_[1].cost(), 2 * scores_[2].cost()};
      best_ = static_cast<Method>(std::ranges::min_element(costs) - costs.begin());
      scores_ = {};
    }
    turn_ %= kPeriod;
  }

 private:
  static constexpr unsigned kMethods = 3;
  static constexpr unsigned kTimed = 4;
  static constexpr unsigned kPeriod = 512;
  struct Score {
    double bytes = 0;
    double seconds = 0;

    double cost() const { return seconds / bytes; }
  };

  unsigned turn_ = kPeriod - 64;  // The first copies fault their pages in, and would mislead.
  Method best_ = Method::kPlain;
  std::array<Score, kMethods> scores_;
};

}  // namespace
#endif

void copy_bytes(std::byte* target, const std::byte* source, std::size_t bytes) {
  constexpr std::uintptr_t kPage = 4096;
  constexpr std::uintptr_t kSlowWithin = 32;
  constexpr std::size_t kVectorPiece = 2 * kKiB;  // glibc copies this much with vectors.
  const std::uintptr_t ahead =
      (reinterpret_cast<std::uintptr_t>(target) - reinterpret_cast<std::uintptr_t>(source)) % kPage;
  const std::size_t piece = ahead != 0 && ahead < kSlowWithin ? kVectorPiece : bytes;
  for (std::size_t at = 0; at < bytes; at += piece) {
    std::memcpy(target + at, source + at, std::min(piece, bytes - at));
  }
}

void copy_for_peer(std::byte* target, const std::byte* source, std::size_t bytes) {
#ifdef __x86_64__
  if (bytes >= kLeastStreamed) {
    thread_local Trial trial;
    const Clock::time_point start = trial.is_timing() ? Clock::now() : Clock::time_point();
    if (trial.method() == Method::kAroundCaches) {
      copy_around_caches(target, source, bytes);
    } else if (trial.method() == Method::kInQuarters) {
      copy_in_quarters(target, source, bytes);
    } else {
      copy_bytes(target, source, bytes);
    }
    if (trial.is_timing()) {
      _mm_mfence();
      trial.record(bytes, Clock::now() - start);
    }
    trial.next();
    return;
  }
#endif
  copy_bytes(target, source, bytes);
}

void copy_to_memory(std::byte* target, const std::byte* source, std::size_t bytes) {
#ifdef __x86_64__
  if (bytes >= kLeastStreamed) {
    copy_around_caches(target, source, bytes);
    return;
  }
#endif
  copy_bytes(target, source, bytes);
}

}  // namespace accl
