// What the lobby and its callers say to each other.

#include <unistd.h>

#include <algorithm>

#include "base/host.h"
#include "base/settings.h"
#include "runtime/bootstrap/lobby.h"
#include "runtime/core/stall.h"

namespace accl::runtime {
namespace {

std::chrono::milliseconds read_time(WireReader& reader) {
  return bounded(std::chrono::milliseconds(reader.get<std::int64_t>()));
}

std::vector<int> read_numbers(WireReader& reader) {
  std::vector<int> numbers(reader.get_below(kMostRanks + 1));
  for (int& number : numbers) number = reader.get<int>();
  return numbers;
}

void write_numbers(WireWriter& writer, std::span<const int> numbers) {
  writer.put(static_cast<std::uint32_t>(numbers.size())).append(std::as_bytes(numbers));
}

}  // namespace

Invitation Invitation::read(WireReader& reader) {
  Invitation invitation{reader.get<std::uint64_t>(), read_time(reader), reader.get_text(),
                        read_numbers(reader), read_numbers(reader)};
  if (invitation.members() == 0 || invitation.members() >= invitation.size()) {
    fail(ErrorCode::kMismatch, "a peer sent an invitation that has no room for a newcomer");
  }
  return invitation;
}

void Invitation::write(WireWriter& writer) const {
  writer.put(attempt).put(std::int64_t{patience.count()}).put_text(name);
  write_numbers(writer, global_ranks);
  write_numbers(writer, gpu_indices);
}

LobbyRequest LobbyRequest::make(const BootstrapId& bootstrap_id, const transport::Trust& trust,
                                Kind kind, std::chrono::milliseconds wait, std::string failure) {
  LobbyRequest request{.kind = kind,
                       .wait = bounded(wait),
                       .process = concat("host ", host_name(), ", pid ", getpid()),
                       .failure = std::move(failure)};
  if (!request.failure.empty()) return request;
  request.settings = shared_settings();
  request.secret_checksum = trust.checksum(bootstrap_id.token.words[0]);
  return request;
}

LobbyRequest LobbyRequest::read(WireReader& reader) {
  if (const std::string version = reader.get_text(); version != version_text()) {
    fail(ErrorCode::kMismatch, "this process runs ACCL ", version,
         ", and the one that made the id runs ", version_text());
  }
  LobbyRequest request{static_cast<Kind>(reader.get_below(static_cast<int>(Kind::kClose) + 1)),
                       read_time(reader),
                       reader.get_text(),
                       reader.get<std::uint32_t>(),
                       reader.get_text(),
                       static_cast<int>(reader.get_below(kMostRanks)),
                       static_cast<int>(reader.get_below(kMostRanks + 1)),
                       reader.get_text()};
  if (request.kind == Kind::kAdmit) request.invitation = Invitation::read(reader);
  return request;
}

WireWriter LobbyRequest::write() const {
  WireWriter body;
  body.put_text(version_text()).put(static_cast<std::uint32_t>(kind));
  body.put(std::int64_t{wait.count()}).put_text(settings).put(secret_checksum).put_text(process);
  body.put(rank).put(size).put_text(failure);
  if (kind == Kind::kAdmit) invitation.write(body);
  return body;
}

WireReader LobbyAnswer::read() const {
  WireReader reader(record);
  if (reader.get<std::uint32_t>() != 0) throw reader.get_error(kMostRanks);
  return reader;
}

Token token_of_attempt(const Token& token, std::uint64_t attempt) {
  const auto& [low, high] = token.words;
  return {{hash_of(low, high, attempt), hash_of(high, low, attempt)}};
}

// The session shares the lobby's listeners, which are open by now.
UniqueId id_of_attempt(BootstrapId bootstrap_id, std::uint64_t attempt) {
  constexpr std::size_t kMostAddresses = 4;  // An id has room for those, and an advertised one.
  bootstrap_id.server = bootstrap_id.socket_name();
  bootstrap_id.token = token_of_attempt(bootstrap_id.token, attempt);
  bootstrap_id.derived = bootstrap_id.reusable = false;
  bootstrap_id.is_rank_0s = false;
  if (!bootstrap_id.host.empty()) {
    bootstrap_id.addresses = transport::resolve(std::exchange(bootstrap_id.host, {}));
    bootstrap_id.addresses.resize(std::min(bootstrap_id.addresses.size(), kMostAddresses));
    if (bootstrap_id.addresses.empty()) bootstrap_id.advertised.reset();
    if (bootstrap_id.advertised) bootstrap_id.advertised->address = bootstrap_id.addresses.front();
  }
  return bootstrap_id.write();
}

}  // namespace accl::runtime
