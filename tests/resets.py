"""Resets the TCP connections of processes that a test has started. It needs neither nft nor ss."""

import contextlib
import ctypes
import os
import socket
import threading
from pathlib import Path
from random import Random

SYS_PIDFD_GETFD = 438
TCP_ESTABLISHED = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _borrow_sockets(pid, stack):
    process = os.pidfd_open(pid)
    stack.callback(os.close, process)
    for entry in sorted(Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if not str(entry.readlink()).startswith("socket:"):
                continue
            number = _libc.syscall(SYS_PIDFD_GETFD, process, int(entry.name), 0)
            if number < 0:
                continue  # It has just been closed.
            try:
                yield stack.enter_context(socket.socket(fileno=number))
            except OSError:
                os.close(number)  # The descriptor has been reused for something else.


def _is_connection(one, spare_ports):
    try:
        state = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]
        ports = {one.getsockname()[1], one.getpeername()[1]} if state == TCP_ESTABLISHED else None
    except OSError:
        return False
    return ports is not None and ports.isdisjoint(spare_ports)


def reset_connections(pid, random=None, spare_ports=()):
    """Resets all of the process's connections, or some that `random` picks, and returns how many.

    Both ends see ECONNRESET, and what this end had not yet sent or read is gone.
    """
    with contextlib.ExitStack() as stack:
        try:
            found = [one for one in _borrow_sockets(pid, stack) if _is_connection(one, spare_ports)]
        except (ProcessLookupError, FileNotFoundError):
            return 0
        if random and found:
            found = random.sample(found, random.randint(1, len(found)))
        unspecified = bytes(16)  # Connecting to AF_UNSPEC aborts a connection.
        return sum(_libc.connect(one.fileno(), unspecified, len(unspecified)) == 0 for one in found)


@contextlib.contextmanager
def resetting(pids, seed, pause=0.02, spare_ports=(), easing=1.0):
    """Resets at random moments, `pause` seconds apart on average. Gives the list of the counts.

    Each pause is `easing` times the last, since no handshake survives resets that are quicker than
    it. Its time depends on the load, and on the key exchange that the host's OpenSSL prefers.
    """
    random, counts, done = Random(seed), [], threading.Event()

    def run():
        while not done.wait(random.uniform(0, 2 * pause * easing ** len(counts))):
            some = random if random.random() < 0.7 else None
            counts.append(reset_connections(random.choice(pids), some, spare_ports))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield counts
    finally:
        done.set()
        thread.join()
