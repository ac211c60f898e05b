#include "runtime/elastic/grow_mailbox.h"

#include <utility>

namespace accl::runtime {

void GrowMailbox::open() {
  ++number_;
  own_.reset();
  askers_.clear();
  agreeing_ = {members_.rank()};
  is_denied_ = false;
}

void GrowMailbox::send(int rank, Kind kind) const {
  if (rank == members_.rank() || members_.has_departed(rank)) return;
  control_.send_note(rank,
                     start_note(Note::kGrow).put(number_).put(static_cast<std::uint32_t>(kind)));
}

void GrowMailbox::settle(bool has_seen_success) {
  own_ = has_seen_success ? Kind::kYes : Kind::kNo;
  for (const int rank : std::exchange(askers_, {})) send(rank, *own_);
}

void GrowMailbox::ask_all() {
  for (int rank = 0; rank < members_.size(); ++rank) send(rank, Kind::kAsk);
}

std::optional<bool> GrowMailbox::verdict() const {
  if (is_denied_) return false;
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (!agreeing_.contains(rank) && !members_.has_departed(rank)) return {};
  }
  return true;
}

void GrowMailbox::on_note(int from, WireReader& reader) {
  if (reader.get<std::uint32_t>() != number_) return;
  switch (static_cast<Kind>(reader.get_below(static_cast<int>(Kind::kNo) + 1))) {
    case Kind::kAsk:
      if (own_) {
        send(from, *own_);
      } else {
        askers_.insert(from);
      }
      break;
    case Kind::kYes:
      agreeing_.insert(from);
      break;
    case Kind::kNo:
      is_denied_ = true;
      break;
  }
}

}  // namespace accl::runtime
