// What start-up reads: an id, what comes to a rendezvous server or its lobby, and its answer.
// Nothing here calls an address that it has read.

#include <algorithm>

#include "runtime/bootstrap/lobby.h"
#include "runtime/bootstrap/roster.h"
#include "streams.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostRecordBytes = 64 * kMiB;

template <typename Action>
void attempt(const Action& action) {
  try {
    action();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
}

void read_id(std::span<const std::byte> input) {
  UniqueId id;
  std::ranges::copy(input.first(std::min(input.size(), id.bytes.size())), id.bytes.begin());
  const BootstrapId bootstrap_id = BootstrapId::read(id);
  fuzz::require(BootstrapId::read(bootstrap_id.write()).group_id() == bootstrap_id.group_id());
}

// The input is a run of records, each as if from another rank.
void hold_session(std::span<const std::byte> input) {
  transport::Poller poller;
  fuzz::Stream stream;
  transport::Socket socket(poller, std::move(stream.near));
  fuzz::feed(stream.far, input);
  poller.poll({});
  Roster roster;
  std::vector<std::uint32_t> ranks;
  attempt([&] {
    while (!roster.is_closed({})) {
      RecordReader reader(kMostRecordBytes);
      if (!reader.read(socket)) return;
      if (const auto rank = roster.enter(reader.record())) ranks.push_back(*rank);
    }
  });
  if (input.size() % 8 == 6 && !ranks.empty()) roster.renew(ranks.front(), input.subspan(4));
  if (input.size() % 8 == 7 && !ranks.empty()) roster.on_gone(ranks.front());
  if (!roster.is_closed(Clock::time_point::max())) return;
  // A group forms only of ranks 0 to n - 1, once each.
  const WireWriter answer = roster.answer();
  if (WireReader(answer.bytes()).get<std::uint32_t>() != 0) return;
  std::ranges::sort(ranks);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) fuzz::require(ranks[rank] == rank);
  fuzz::require(read_roster(answer.bytes(), ranks.size()).size() == ranks.size());
}

// The input is a run of records, each from a caller of its own.
void hold_lobby(std::span<const std::byte> input) {
  constexpr std::size_t kMostCallers = 8;
  transport::Poller poller;
  Lobby lobby;
  std::list<fuzz::Stream> streams;
  while (input.size() >= sizeof(std::uint32_t) && streams.size() < kMostCallers) {
    const std::size_t size = sizeof(std::uint32_t) + WireReader(input).get<std::uint32_t>();
    const auto record = input.first(std::min(size, input.size()));
    input = input.subspan(record.size());
    fuzz::Stream& stream = streams.emplace_back();
    lobby.admit({std::make_unique<transport::Socket>(poller, std::move(stream.near)),
                 {.sender = streams.size()}},
                false);
    fuzz::feed(stream.far, record);
    poller.poll({});
    lobby.advance({[](std::uint64_t) {}, [](std::uint64_t, const Error&) {}});
  }
}

}  // namespace
}  // namespace accl::runtime

accl::fuzz::Seeds accl::fuzz::seeds() {
  using namespace runtime;
  const transport::Address address{.bytes = {0xfd}};
  Seeds seeds{seed_of(BootstrapId{.port = 1, .host = "b", .addresses = {address}}.write().bytes)};
  for (const std::uint32_t second : {1, 0}) {
    Roster roster;
    std::string& entries = seeds.emplace_back();
    for (const std::uint32_t rank : {0U, second}) {
      Entry entry{.version = "1", .rank = rank, .size = 2, .timeout_ms = 1000, .settings = "a=b"};
      entry.info.contact.addresses = {address};
      entry.ready_for = {1, transport::Reach::kNetwork};
      entries += seed_of(make_record(entry.write()).bytes());
      roster.enter(entry.write().bytes());
    }
    seeds.push_back(seed_of(roster.answer().bytes()));
  }
  std::string& requests = seeds.emplace_back();
  for (const LobbyRequest& request :
       {LobbyRequest{}, LobbyRequest{.wait = std::chrono::hours(1), .rank = 1},
        LobbyRequest{.wait = std::chrono::hours(1)},
        LobbyRequest{.kind = LobbyRequest::Kind::kAdmit,
                     .invitation = {.global_ranks = {0, 1, 2}, .gpu_indices = {0}}}}) {
    requests += seed_of(make_record(request.write()).bytes());
  }
  return seeds;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace accl::runtime;
  const std::span<const std::byte> input = accl::fuzz::bytes_of(data, size);
  attempt([&] { read_id(input); });
  attempt([&] { read_roster(input, 2); });
  attempt([&] { read_terms(input); });
  hold_session(input);
  hold_lobby(input);
  return 0;
}
