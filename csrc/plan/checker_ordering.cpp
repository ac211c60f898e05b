#include "plan/checker_ordering.h"

#include <algorithm>
#include <array>
#include <map>

namespace accl::plan::checker {
namespace {

bool blocks(const Step& step) {
  return step.action == Action::kWait || step.action == Action::kReceive;
}

}  // namespace

bool Clocks::follows(Event later, Event earlier) const {
  if (later.step < 0) return false;
  const std::size_t row = ordering_.number(later) * ordering_.subject_.ranks();
  return counts_[row + earlier.rank] > earlier.step;
}

Ordering::Ordering(const Subject& subject) : subject_(subject) {
  for (int rank = 0; rank < subject.ranks(); ++rank) {
    first_numbers_.push_back(events_.size());
    for (int step = 0; step < subject.step_count(rank); ++step) events_.push_back({rank, step});
  }
  partners_.resize(events_.size());
  pair_signals();
  pair_messages();
  find_schedule();
}

void Ordering::pair_signals() {
  std::vector<std::array<Event, kSignalChannels>> signals(subject_.ranks());
  for (const Event event : events_) {
    const Step& step = subject_.step(event);
    if (step.action != Action::kSignal) continue;
    // A channel is one count of slices, which cannot tell two signals apart.
    Event& signal = signals[event.rank][step.channel];
    if (signal.step >= 0) subject_.reject(event, "signals channel ", step.channel, " again");
    signal = event;
    // A kernel has one count for all channels.
    const auto is_given = [&](Event other) {
      return other.step >= 0 && subject_.step(other).engine == step.engine;
    };
    if (is_kernel(step.engine) &&
        std::ranges::any_of(std::span(signals[event.rank]).subspan(step.channel + 1), is_given)) {
      subject_.reject(event, "signals its channels out of order");
    }
  }
  for (const Event event : events_) {
    const Step& step = subject_.step(event);
    if (step.action != Action::kWait) continue;
    partners_[number(event)] = signals[step.peer][step.channel];
    if (partner(event).step < 0) {
      subject_.reject(event, "waits for a signal that rank ", step.peer, " never gives");
    }
    if (subject_.step(partner(event)).engine != step.engine) {
      subject_.reject(event, "waits for a signal from another engine");
    }
  }
}

void Ordering::pair_messages() {
  struct Ends {
    Event send;
    Event receive;
  };
  std::map<std::array<int, 3>, Ends> messages;
  for (const Event event : events_) {
    const Step& step = subject_.step(event);
    if (step.engine != Engine::kNetwork) continue;
    Event& end = step.action == Action::kSend
                     ? messages[{event.rank, step.peer, step.channel}].send
                     : messages[{step.peer, event.rank, step.channel}].receive;
    if (end.step >= 0) subject_.reject(event, "reuses the channel of step ", end.step);
    end = event;
  }
  for (const auto& [key, ends] : messages) {
    const auto [send, receive] = ends;
    if (receive.step < 0) subject_.reject(send, "is never received by rank ", key[1]);
    if (send.step < 0) subject_.reject(receive, "is never sent by rank ", key[0]);
    if (subject_.step(send).extent.cells() != subject_.step(receive).extent.cells() ||
        subject_.first_piece(send) != subject_.first_piece(receive)) {
      subject_.reject(receive, "can differ in size from ", subject_.name(send));
    }
    partners_[number(send)] = receive;
    partners_[number(receive)] = send;
  }
}

void Ordering::find_schedule() {
  std::vector<int> next(subject_.ranks());
  const auto can_run = [&](Event event) {
    if (event.step == subject_.step_count(event.rank)) return false;
    return !blocks(subject_.step(event)) || next[partner(event).rank] > partner(event).step;
  };
  while (schedule_.size() < events_.size()) {
    const std::size_t before = schedule_.size();
    for (int rank = 0; rank < subject_.ranks(); ++rank) {
      while (can_run({rank, next[rank]})) schedule_.push_back({rank, next[rank]++});
    }
    if (schedule_.size() > before) continue;
    const Event stuck =
        *std::ranges::find_if(events_, [&](Event event) { return event.step == next[event.rank]; });
    subject_.reject(stuck, "deadlocks, waiting for ", subject_.name(partner(stuck)));
  }
}

Clocks Ordering::clocks(const std::function<bool(const Piece&)>& is_present) const {
  const std::size_t ranks = subject_.ranks();
  Clocks clocks(*this);
  clocks.counts_.resize(events_.size() * ranks);
  const auto row = [&](Event event) {
    return std::span(clocks.counts_).subspan(number(event) * ranks, ranks);
  };
  for (const Event event : schedule_) {
    const std::span<int> mine = row(event);
    if (event.step > 0) std::ranges::copy(row({event.rank, event.step - 1}), mine.begin());
    mine[event.rank] = event.step + 1;
    const Step& step = subject_.step(event);
    if (blocks(step) && (step.extent.chunks == 0 || is_present(subject_.first_piece(event)))) {
      std::ranges::transform(mine, row(partner(event)), mine.begin(), std::ranges::max);
    }
  }
  return clocks;
}

}  // namespace accl::plan::checker
