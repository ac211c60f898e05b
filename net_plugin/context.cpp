#include "context.h"

#include "worker_pool.h"

namespace accl::plugin {

void Closer::operator()(Listener* listener) const {
  const std::unique_ptr<Listener> owned(listener);
  listener->worker->run([&](ConnectionManager& manager) { manager.close(*listener); });
}

void Closer::operator()(Connection* connection) const {
  const std::unique_ptr<Connection> owned(connection);
  connection->worker->run([&](ConnectionManager& manager) { manager.close(*connection); });
}

Open<Listener> listen(std::span<std::byte, abi::kHandleBytes> handle) {
  const std::uint8_t index = next_worker_index();
  Open<Listener> listener(new Listener{.worker = worker_at(index)});
  listener->worker->run([&](ConnectionManager& manager) {
    Handle own = manager.listen(*listener);
    own.worker_index = index;
    own.write(handle);
  });
  return listener;
}

Open<Connection> accept(Listener& listener) {
  listener.is_awaited = true;
  listener.worker->try_progress();
  if (!listener.has_news) return nullptr;
  Open<Connection> receiver;
  listener.worker->run([&](ConnectionManager&) {
    listener.is_awaited = false;
    listener.waited = {};
    listener.has_news = listener.pending.size() > 1;
    const std::optional<Error> error = std::exchange(listener.error, {});
    if (listener.pending.empty()) throw Error(*error);
    receiver.reset(listener.pending.front().release());
    receiver->worker = listener.worker;
    listener.pending.pop_front();
  });
  return receiver;
}

Open<Connection> Context::connect(const Handle& handle) {
  const std::pair key(handle.worker, handle.listener);
  std::unique_lock lock(mutex_);
  auto entry = connecting_.extract(key);
  lock.unlock();

  Open<Sender> sender;
  if (entry) {
    sender = std::move(entry.mapped());
  } else {
    auto made = std::make_unique<Sender>();
    made->worker = worker_at(index_facing(handle.worker_index));
    sender.reset(made.release());
    sender->worker->run([&](ConnectionManager& manager) { manager.connect(*sender, handle); });
  }
  sender->worker->try_progress(*sender);
  // In this order, because a connection may open and then end at any moment.
  const bool has_ended = sender->ended();
  if (sender->is_open()) return sender;
  if (has_ended) sender->check();
  lock.lock();
  connecting_.emplace(key, std::move(sender));
  return nullptr;
}

void release_memory(Connection& connection, std::span<const std::byte> memory) {
  connection.worker->run([&](ConnectionManager& manager) {
    if (connection.uses(memory)) manager.close(connection);
  });
}

}  // namespace accl::plugin
