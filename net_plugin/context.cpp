#include "context.h"

#include "stations.h"

namespace accl::plugin {

void Closer::operator()(Listener* listener) const {
  const std::unique_ptr<Listener> owned(listener);
  listener->station->run([&](Switchboard& switchboard) { switchboard.close(*listener); });
}

void Closer::operator()(Lane* lane) const {
  const std::unique_ptr<Lane> owned(lane);
  lane->station->run([&](Switchboard& switchboard) { switchboard.close(*lane); });
}

Open<Listener> listen(std::span<std::byte, abi::kHandleBytes> handle) {
  const std::uint8_t seat = next_seat();
  Open<Listener> listener(new Listener{.station = station_at(seat)});
  listener->station->run([&](Switchboard& switchboard) {
    Handle own = switchboard.listen(*listener);
    own.seat = seat;
    own.write(handle);
  });
  return listener;
}

Open<Lane> accept(Listener& listener) {
  listener.is_awaited = true;
  listener.station->help();
  if (!listener.has_news) return nullptr;
  Open<Lane> receiver;
  listener.station->run([&](Switchboard&) {
    listener.is_awaited = false;
    listener.waited = {};
    listener.has_news = listener.callers.size() > 1;
    const std::optional<Error> trouble = std::exchange(listener.trouble, {});
    if (listener.callers.empty()) throw Error(*trouble);
    receiver.reset(listener.callers.front().release());
    receiver->station = listener.station;
    listener.callers.pop_front();
  });
  return receiver;
}

Open<Lane> Context::connect(const Handle& handle) {
  const std::pair key(handle.station, handle.listener);
  std::unique_lock lock(mutex_);
  auto entry = calling_.extract(key);
  lock.unlock();

  Open<Sender> sender;
  if (entry) {
    sender = std::move(entry.mapped());
  } else {
    auto made = std::make_unique<Sender>();
    made->station = station_at(seat_facing(handle.seat));
    sender.reset(made.release());
    sender->station->run([&](Switchboard& switchboard) { switchboard.connect(*sender, handle); });
  }
  sender->station->help(*sender);
  // In this order, because a lane may open and then end at any moment.
  const bool has_ended = sender->ended();
  if (sender->is_open()) return sender;
  if (has_ended) sender->check();
  lock.lock();
  calling_.emplace(key, std::move(sender));
  return nullptr;
}

void vacate(Lane& lane, std::span<const std::byte> memory) {
  lane.station->run([&](Switchboard& switchboard) {
    if (lane.uses(memory)) switchboard.close(lane);
  });
}

}  // namespace accl::plugin
