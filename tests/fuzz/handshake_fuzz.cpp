// Both sides of the handshake, and the contact that a caller hands over.

#include <algorithm>

#include "streams.h"
#include "transport/socket/contact.h"
#include "transport/socket/handshake.h"
#include "transport/socket/local_socket.h"

namespace accl::transport {
namespace {

constexpr Token kToken{{0x0123456789abcdef, 0xfedcba9876543210}};
constexpr std::byte kWelcome{0xac};

void call(Poller& poller, std::span<const std::byte> input) {
  const std::uint64_t name = Token::random().words[0];
  Acceptor acceptor(poller, kToken);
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
  const bool has_token = input.size() >= sizeof(Hello) &&
                         std::ranges::equal(input.first(sizeof kToken), bytes_of(kToken));
  fuzz::require(admitted == (has_token && input.size() > sizeof(Hello)));
  std::byte answer{};
  fuzz::require((recv(caller.get(), &answer, 1, MSG_DONTWAIT) == 1) == has_token);
}

void answer(Poller& poller, std::span<const std::byte> input) {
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
  fuzz::require(connected == (!input.empty() && input[0] == kWelcome));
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

accl::fuzz::Seeds accl::fuzz::seeds() {
  using namespace transport;
  const Contact contact{kToken, 5000, {Address{.bytes = {0xfd}}, Address{}}, "has no RDMA device"};
  WireWriter whole;
  WireWriter compact;
  contact.write(whole);
  contact.write_compact(compact, 2 * Contact::kLeastCompactBytes);
  return {seed_of(WireWriter().put(Hello{.token = kToken, .sender = 3}).put(kWelcome).bytes()),
          seed_of({&kWelcome, 1}), seed_of(whole.bytes()), seed_of(compact.bytes())};
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace accl::transport;
  const std::span<const std::byte> input = accl::fuzz::bytes_of(data, size);
  Poller poller;
  call(poller, input);
  answer(poller, input);
  read_contact(Contact::read, input);
  read_contact(Contact::read_compact, input);
  return 0;
}
