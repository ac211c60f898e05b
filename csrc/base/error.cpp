#include "base/error.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace accl {
namespace {

constexpr const char* kDescriptorAdvice = " (raise `ulimit -n`)";

}  // namespace

Error::Error(ErrorCode code, const std::string& message, std::vector<int> ranks)
    : Error(code, message) {
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  ranks_ = std::make_shared<const std::vector<int>>(std::move(ranks));
}

Error Error::reworded(const std::string& message) const {
  Error other(code_, message);
  other.ranks_ = ranks_;
  other.global_ranks_ = global_ranks_;
  return other;
}

Error Error::with_global_ranks(std::span<const int> of_group) const {
  Error other = *this;
  other.global_ranks_ = std::make_shared<const std::vector<int>>(renumbered(ranks(), of_group));
  return other;
}

std::vector<int> renumbered(std::span<const int> ranks, std::span<const int> numbers) {
  std::vector<int> result;
  for (const int rank : ranks) {
    if (rank >= 0 && rank < std::ssize(numbers)) result.push_back(numbers[rank]);
  }
  std::ranges::sort(result);
  return result;
}

std::string errno_text(int number) { return std::generic_category().message(number); }

void fail_errno(std::string_view action) { fail_errno(action, errno); }

void fail_errno(std::string_view action, int number) {
  fail(ErrorCode::kSystem, "cannot ", action, ": ", errno_text(number),
       number == EMFILE ? kDescriptorAdvice : "");
}

// Once it has come from a peer, an error names a rank.
bool is_lack_of_descriptors(const Error& error) {
  return error.ranks().empty() && std::string_view(error.what()).ends_with(kDescriptorAdvice);
}

std::string shortened(std::string_view text, std::size_t most) {
  if (text.size() <= most) return std::string(text);
  constexpr std::string_view kGap = " ... ";
  const std::size_t half = (std::max(most, kGap.size()) - kGap.size()) / 2;
  return concat(text.substr(0, half), kGap, text.substr(text.size() - half));
}

std::string describe_ranks(std::span<const int> ranks) {
  constexpr int kMostRuns = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  int runs = 0;
  for (std::size_t first = 0; first < ranks.size();) {
    if (runs++ == kMostRuns) return concat(text, " and ", ranks.size() - first, " more");
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += concat(first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += concat("-", ranks[last]);
    first = last + 1;
  }
  return text;
}

}  // namespace accl
