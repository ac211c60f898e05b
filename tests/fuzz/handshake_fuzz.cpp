// Both sides of the handshake, and the contact that a caller hands over.

#include <algorithm>

#include "../cpp/wiretap.h"
#include "streams.h"
#include "transport/socket/acceptor.h"
#include "transport/socket/contact.h"
#include "transport/socket/dialer.h"
#include "transport/socket/local_socket.h"

namespace accl::transport {
namespace {

using test::Wiretap;

constexpr Token kToken{{0x0123456789abcdef, 0xfedcba9876543210}};
constexpr Token kCallersToken{{1, 2}};
constexpr std::string_view kData = "what the caller goes on to say";

// Only the callee wishes for encryption.
Wiretap make_tap() {
  return {{.token = kToken, .sender = 3, .own_token = kCallersToken},
          {kToken, Trust().insisting()}};
}

void call_locally(std::span<const std::byte> input) {
  Poller poller;
  const std::uint64_t name = Token::random().words[0];
  Acceptor acceptor(poller, {[](const Claim& claim) {
                      return claim.is_for(kToken) ? std::optional(Key{kToken}) : std::nullopt;
                    }});
  acceptor.guard(listen_locally(name, Framing::kStream));
  const Fd caller = connect_locally(name, Framing::kStream);
  // In two parts, since a Hello may come in any.
  const std::size_t split =
      input.empty() ? 0 : static_cast<std::size_t>(input.back()) % input.size();
  bool admitted = false;
  for (const std::span<const std::byte> part : {input.first(split), input.subspan(split)}) {
    fuzz::feed(caller, part);
    poller.poll({});
    admitted |= acceptor.admit().has_value();
  }
  const Hello hello = input.size() >= sizeof(Hello) ? WireReader(input).get<Hello>() : Hello();
  const bool is_right = hello.token == kToken && hello.protocol < 256;
  fuzz::require(admitted == (is_right && input.size() > sizeof(Hello)));
  std::byte answer{};
  fuzz::require((recv(caller.get(), &answer, 1, MSG_DONTWAIT) == 1) == is_right);
}

void answer_locally(std::span<const std::byte> input) {
  Poller poller;
  fuzz::Stream stream;
  Dialer dialer(poller, std::move(stream.near), {.token = kToken});
  fuzz::feed(stream.far, input);
  poller.poll({});
  bool connected = false;
  try {
    connected = dialer.progress() != nullptr;
  } catch (const Error&) {
    fuzz::require(dialer.refused());
  }
  fuzz::require(connected == (!input.empty() && input[0] == bytes_of(Verdict::kWelcome)[0]));
}

// No input can know an end's random numbers, so none may satisfy it, recordings included.
void impersonate(Wiretap::Side victim, std::string_view input) {
  Wiretap tap = make_tap();
  tap.is_cut_off = {true, true};
  const std::size_t split =
      input.empty() ? 0 : static_cast<unsigned char>(input.back()) % input.size();
  for (const std::string_view part : {input.substr(0, split), input.substr(split)}) {
    tap.tell(victim, part);
    tap.run();
  }
  tap.hang_up_on(victim);
  tap.run();
  fuzz::require(!tap.sockets[victim] && !tap.errors[victim].empty());
}

// The input lists changes to a real call: a side, a place and the bits to flip.
void meddle(std::span<const std::byte> input) {
  Wiretap tap = make_tap();
  std::array<std::array<char, 1024>, 2> flips{};
  for (WireReader reader(input); input.size() >= 3; input = input.subspan(3)) {
    const auto where = reader.get<std::uint16_t>();
    flips[where % 2][where / 2 % flips[0].size()] = reader.get<char>();
  }
  tap.alter = [&](Wiretap::Side from, std::size_t place, char& byte) {
    if (place < flips[from].size()) byte = static_cast<char>(byte ^ flips[from][place]);
  };
  tap.run();
  for (const auto& socket : tap.sockets) fuzz::require(!socket || socket->is_encrypted());
  const bool is_untouched = flips == decltype(flips){};
  if (!tap.sockets[Wiretap::kCallee]) {
    fuzz::require(!is_untouched);
    return;
  }
  fuzz::require(tap.accepted.hello.sender == 3 && tap.accepted.hello.purpose == 0 &&
                tap.accepted.callers_token == kCallersToken && !tap.accepted.is_spare);
  std::string text(kData);
  const iovec part{text.data(), text.size()};
  fuzz::require(tap.sockets[Wiretap::kCaller]->send({&part, 1}) == std::ssize(text));
  tap.relay();
  std::ranges::fill(text, 0);
  const bool has_come = tap.sockets[Wiretap::kCallee]->receive({&part, 1}) > 0;
  fuzz::require(has_come ? text == kData : !is_untouched);
}

// It plans routes, and dials none.
void read_contact(Contact (*read)(WireReader&), std::span<const std::byte> input) {
  try {
    WireReader reader(input);
    const Contact contact = read(reader);
    const std::vector<Interface> own{{"eth0", Address{.bytes = {0xfd}, .prefix = 64}}};
    fuzz::require(plan_routes(own, contact.addresses).size() == contact.addresses.size());
    for (const Address& address : contact.addresses) {
      fuzz::require(!address.text().empty() && address.reaches_directly(address));
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
}

}  // namespace
}  // namespace accl::transport

// The first byte of an input chooses what the rest is for.
accl::fuzz::Seeds accl::fuzz::seeds() {
  using namespace transport;
  const Contact contact{kToken,
                        5000,
                        {Address{.bytes = {0xfd}}, Address{}},
                        "has no RDMA device",
                        Endpoint{Address{.bytes = {0xfd}}, 6000}};
  WireWriter whole;
  WireWriter compact;
  contact.write(whole);
  contact.write_compact(compact, 2 * Contact::kLeastCompactBytes);
  Wiretap tap = make_tap();
  tap.run();
  const std::string hello = seed_of(accl::bytes_of(Hello{.token = kToken, .sender = 3}));
  const std::string old_hello = seed_of(accl::bytes_of(Hello{.token = kToken, .protocol = 7}));
  const std::string welcome = seed_of(accl::bytes_of(Verdict::kWelcome));
  return {"0" + hello + welcome,
          "1" + welcome,
          "2" + tap.heard[Wiretap::kCaller],
          "2" + old_hello + welcome,
          "3" + tap.heard[Wiretap::kCallee],
          "4\x80\x03\x01",
          "5" + seed_of(whole.bytes()),
          "6" + seed_of(compact.bytes())};
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace accl::transport;
  if (size == 0) return 0;
  const std::span<const std::byte> input = accl::fuzz::bytes_of(data, size).subspan(1);
  const std::string_view text = accl::fuzz::text_of(data, size).substr(1);
  switch (data[0] % 8) {
    case 0:
      call_locally(input);
      break;
    case 1:
      answer_locally(input);
      break;
    case 2:
      impersonate(Wiretap::kCallee, text);
      break;
    case 3:
      impersonate(Wiretap::kCaller, text);
      break;
    case 5:
      read_contact(Contact::read, input);
      break;
    case 6:
      read_contact(Contact::read_compact, input);
      break;
    default:
      meddle(input);
  }
  return 0;
}
