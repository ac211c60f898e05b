#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "runtime/bootstrap/rendezvous.h"

namespace accl::runtime {

// Who has come to a rendezvous server, and whether they agree. It touches no socket.
class Roster {
 public:
  // Takes a rank's entry, whatever it holds. Returns the rank that it claims, if it is that
  // legible. A rank that `is_own` is in the rendezvous server's process.
  std::optional<std::uint32_t> enter(std::span<const std::byte> record, bool is_own = false);
  // These are for a rank that has entered. It hands in its entry again after terms, or a reset.
  void renew(std::uint32_t rank, std::span<const std::byte> record);
  // The terms that it has yet to meet, as read_terms() takes them.
  std::optional<WireWriter> terms_for(std::uint32_t rank) const;
  void on_gone(std::uint32_t rank);
  void on_error(const Error& error);
  // A caller has come across NAT.
  void on_translated() { has_seen_nat_ = true; }
  // A caller was turned away. It has proved nothing, so this only adds to a timeout's message.
  void on_refusal(std::string text) { refusal_ = std::move(text); }

  bool is_in_range(std::uint32_t rank) const { return rank < most_ranks_; }
  int shown(std::uint32_t rank) const { return shown_rank(global_ranks_, rank); }
  bool has_failed() const { return failure_.has_value(); }
  // Whether there is an answer: everyone's PeerInfos, or what went wrong.
  bool is_closed(Clock::time_point now);
  // As read_roster() takes it.
  WireWriter answer() const;

 private:
  void read_rest(WireReader& reader, Entry& entry, bool is_own = false);
  void enrol(const Entry& entry);
  void set_terms();
  void check_ready(const Entry& entry);
  void watch_missing(Clock::time_point now);
  std::string who(const Entry& entry) const;

  std::optional<Entry> first_;
  std::map<int, Entry> entries_;
  std::vector<int> global_ranks_;  // Once an entry has listed them.
  // Once all have come:
  Terms terms_;
  std::vector<int> hosts_;  // For each rank, the lowest that it can share memory with.
  std::set<int> unready_;
  std::size_t entered_ = 0;
  std::size_t most_ranks_ = 1;
  std::optional<Error> failure_;
  std::string refusal_;
  bool has_seen_nat_ = false;
  Clock::time_point deadline_ = Clock::time_point::max();
  Clock::time_point first_came_;
  Clock::duration next_warning_{};
};

// Nothing if the answer is the final one.
std::optional<Terms> read_terms(std::span<const std::byte> answer);
// Throws the error that the answer holds, if it is not the PeerInfos of `size` ranks.
std::vector<PeerInfo> read_roster(std::span<const std::byte> answer, std::size_t size);

}  // namespace accl::runtime
