#include "base/copy.h"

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
  for (; bytes >= kLine; bytes -= kLine, source += kLine, target += kLine) {
    for (std::size_t part = 0; part < kLine / sizeof(__m128i); ++part) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target) + part,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source) + part));
    }
  }
  _mm_sfence();
  std::memcpy(target, source, bytes);
}

// Each period starts by timing a few copies of each kind.
class Trial {
 public:
  bool is_timing() const { return turn_ < 2 * kTimed; }
  bool streams() const { return is_timing() ? turn_ >= kTimed : streams_; }

  void record(std::size_t bytes, Clock::duration time) {
    Score& score = turn_ < kTimed ? cached_ : streamed_;
    score.bytes += static_cast<double>(bytes);
    score.seconds += to_seconds(time);
  }

  void next() {
    // Streaming also slows the reader, which the writer's clock does not show.
    constexpr double kMargin = 2;
    if (++turn_ == 2 * kTimed) {
      streams_ = cached_.seconds * streamed_.bytes > kMargin * streamed_.seconds * cached_.bytes;
      cached_ = streamed_ = {};
    }
    turn_ %= kPeriod;
  }

 private:
  static constexpr unsigned kTimed = 4;
  static constexpr unsigned kPeriod = 512;
  struct Score {
    double bytes = 0;
    double seconds = 0;
  };

  unsigned turn_ = kPeriod - 64;  // The first copies fault their pages in, and would mislead.
  bool streams_ = false;
  Score cached_;
  Score streamed_;
};

}  // namespace
#endif

void copy_for_peer(std::byte* target, const std::byte* source, std::size_t bytes) {
#ifdef __x86_64__
  if (bytes >= kLeastStreamed && reinterpret_cast<std::uintptr_t>(target) % kLine == 0) {
    thread_local Trial trial;
    const Clock::time_point start = trial.is_timing() ? Clock::now() : Clock::time_point();
    if (trial.streams()) {
      copy_around_caches(target, source, bytes);
    } else {
      std::memcpy(target, source, bytes);
    }
    if (trial.is_timing()) {
      _mm_mfence();
      trial.record(bytes, Clock::now() - start);
    }
    trial.next();
    return;
  }
#endif
  if (bytes != 0) std::memcpy(target, source, bytes);
}

}  // namespace accl
