#include "runtime/startup/join.h"

#include <utility>

#include "accl/rendezvous.h"
#include "base/settings.h"
#include "runtime/member.h"
#include "runtime/startup/rendezvous.h"

namespace accl::runtime {
namespace {

void check_place(int rank, int size) {
  if (size < 1 || size > kMostRanks) {
    fail(ErrorCode::kInvalidArgument, "a group has 1 to ", kMostRanks, " ranks, not ", size);
  }
  if (rank < 0 || rank >= size) {
    fail(ErrorCode::kInvalidArgument, "rank ", rank, " is out of range for a group of ", size);
  }
}

// The news of a failure goes over links, which the ranks of a host may not have yet.
void tell_neighbours(Group& group, const Error& error) {
  if (group.size() == 0) return;
  for (const int rank : group.local_ranks()) {
    if (rank == group.rank()) continue;
    const Card& card = group.card(rank);
    group.endpoint().shm().report_failure(card.endpoint, card.secret, group.id(), error);
  }
}

}  // namespace

std::unique_ptr<Member> join(const UniqueId& id, int rank, int size, const Config& config) {
  // Outlives the member, so that what it sets aside is still there for decline().
  const std::shared_ptr<void> reserve = reserve_descriptors();
  std::unique_ptr<Member> member;
  std::vector<Card> cards;
  bool is_meeting = false;
  try {
    check_place(rank, size);
    const Invitation invitation = Invitation::read(id);
    check_settings();
    const std::shared_ptr<Endpoint> endpoint =
        Endpoint::of_this_thread(nullptr, invitation.for_gloo);
    member = std::make_unique<Member>(endpoint, invitation.group_id(), config);
    Card card = endpoint->card();
    if (rank == 0 && size > 1) card.profile = GroupProfile::offer();
    const Config settled = member->group().config();
    is_meeting = true;
    cards = meet(invitation, rank, size, card, settled, [&](const Terms& terms) {
      if (terms.group != member->group().id())
        member = std::make_unique<Member>(endpoint, terms.group, config);
      endpoint->listen(terms.reach);
      card.contact = endpoint->card().contact;
      return card;
    });
  } catch (const Error& error) {
    // Any other error of the meeting either came from it, or says that it cannot be reached.
    if (!is_meeting || is_lack_of_descriptors(error)) decline(id, rank, size, error, config);
    throw;
  }
  try {
    member->form(rank, std::move(cards));
  } catch (const Error& error) {
    try {
      member->endpoint()->run([&] { tell_neighbours(member->group(), error); });
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error says more.
    }
    throw;
  }
  return member;
}

}  // namespace accl::runtime
