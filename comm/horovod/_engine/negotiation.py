"""Finds the requests that every rank has made.

All ranks keep the same table of the requests that they have seen. A round is one allreduce of two
bits for each entry: "some rank has it" and "some rank lacks it". Names and shapes travel only to
add an entry. No rank is a coordinator, and each draws the same conclusions from the same bits.
"""

import enum
import pickle
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from accl.communicator import Communicator
from accl.horovod._engine.request import Key, Signature

# A program that never uses a name twice would make every round longer than the last.
MOST_ENTRIES = 16384

Entry = tuple[Key, Signature]


class Flag(enum.IntEnum):
    """A bit that is set in a round's result if any rank sets it."""

    UNKNOWN = 1  # It has a request that the table lacks.
    JOINED = 2
    ACTIVE = 4  # It has not joined.
    PATIENT = 8  # It will pause before the next round.
    STALLED = 16  # A warning is due.
    EXPIRED = 32
    LEAVING = 64


class Round(NamedTuple):
    flags: int
    ready: list[Entry]
    has_conflict: bool  # Ranks have made one request with different signatures.


class Census(NamedTuple):
    """What each rank brought to the last round."""

    flags: list[int]
    requests: dict[Key, dict[int, Signature]]

    def ranks_with(self, flag: Flag) -> list[int]:
        return [rank for rank, flags in enumerate(self.flags) if flags & flag]

    def missing(self, key: Key) -> list[int]:
        return [rank for rank in self.ranks_with(Flag.ACTIVE) if rank not in self.requests[key]]


class Negotiator:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._entries: list[Entry] = []
        self._slots: dict[Entry, int] = {}
        self._last = (0, 0)  # This rank's flags and slots in the last round.

    def round(self, pending: Collection[Entry], flags: int) -> Round:
        """A collective."""
        while True:
            mine, unknown = 0, []
            for entry in pending:
                if (slot := self._slots.get(entry)) is None:
                    unknown.append(entry)
                else:
                    mine |= 1 << slot
            count = len(self._entries)
            everything = (1 << count) - 1
            lacking = 0 if flags & Flag.JOINED else everything ^ mine
            bits = (lacking << count | mine) << 8 | flags | (Flag.UNKNOWN if unknown else 0)
            vector = _as_array(bits, 8 + 2 * count)
            self._comm.all_reduce(vector, "bor")
            bits = int.from_bytes(vector.tobytes(), "little")
            present, lacking = bits >> 8 & everything, bits >> 8 + count
            if not bits & Flag.UNKNOWN:
                break
            self._learn(unknown, present)
        self._last = flags, mine
        # Only a joined rank can have one signature and not lack another. Otherwise, an entry that
        # is ready is in no conflict.
        suspects = present if bits & Flag.JOINED else present & lacking
        seen: set[Key] = set()
        conflicts: set[Key] = set()
        for key, _ in self._select(suspects):
            (conflicts if key in seen else seen).add(key)
        ready = [entry for entry in self._select(present & ~lacking) if entry[0] not in conflicts]
        return Round(bits & 0xFF, ready, bool(conflicts))

    def census(self) -> Census:
        """A collective whose cost grows with the ranks, for when something is wrong."""
        flags, mine = self._last
        vector = _as_array(mine << 8 | flags, 8 + len(self._entries))
        vectors = np.empty((self._comm.size, vector.size), np.uint8)
        self._comm.all_gather(vector, vectors)
        census = Census([], {})
        for rank, theirs in enumerate(vectors):
            bits = int.from_bytes(theirs.tobytes(), "little")
            census.flags.append(bits & 0xFF)
            for key, signature in self._select(bits >> 8):
                census.requests.setdefault(key, {})[rank] = signature
        return census

    def _learn(self, unknown: list[Entry], present: int) -> None:
        """Only the first rank that has new entries sends them: the others' are mostly the same."""
        comm = self._comm
        message = pickle.dumps(unknown)
        offer = np.array([(comm.rank if unknown else comm.size) << 40 | len(message)], np.int64)
        comm.all_reduce(offer, "min")
        root, length = divmod(int(offer[0]), 1 << 40)
        buffer = np.frombuffer(message if comm.rank == root else bytearray(length), np.uint8)
        comm.broadcast(buffer, root)
        if len(self._entries) > MOST_ENTRIES:
            self._entries = list(self._select(present))
            self._slots = {entry: slot for slot, entry in enumerate(self._entries)}
        for entry in pickle.loads(buffer.tobytes()):
            self._slots[entry] = len(self._entries)
            self._entries.append(entry)

    def _select(self, slots: int) -> Iterator[Entry]:
        while slots:
            lowest = slots & -slots
            yield self._entries[lowest.bit_length() - 1]
            slots ^= lowest


def _as_array(bits: int, count: int) -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
    return np.frombuffer(bytearray(bits.to_bytes((count + 7) // 8, "little")), np.uint8)
