#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "runtime/startup/rendezvous.h"

namespace accl::runtime {

// Who has come to a meeting point, and whether they agree. It touches no socket.
class Roll {
 public:
  // Takes a rank's entry, whatever it holds. Returns the rank that it claims, if it is that
  // legible.
  std::optional<std::uint32_t> enter(std::span<const std::byte> record);
  // For a rank that has entered.
  void on_gone(std::uint32_t rank);
  void on_error(const Error& error);

  // Whether there is an answer: everyone's cards, or what went wrong.
  bool is_closed(Clock::time_point now);
  // As read_roster() takes it.
  WireWriter answer() const;

 private:
  void enrol(const Entry& entry);
  void watch_missing(Clock::time_point now);

  std::optional<Entry> first_;
  std::map<int, Card> cards_;
  std::size_t entered_ = 0;
  std::size_t most_ranks_ = 1;
  std::optional<Error> failure_;
  Clock::time_point deadline_ = Clock::time_point::max();
  Clock::time_point first_came_;
  Clock::duration next_warning_{};
};

// Throws the error that the answer holds, if it is not the cards of `size` ranks.
std::vector<Card> read_roster(std::span<const std::byte> answer, std::size_t size);

}  // namespace accl::runtime
