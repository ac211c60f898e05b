"""`BalancedSampler`: the global batches of DistributedSampler, dealt to even out the tokens."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from accl.errors import InvalidArgumentError


class BalancedSampler(DistributedSampler[int]):
    """Yields this rank's indices, for a DataLoader with the same `batch_size`.

    `lengths` has each sample's tokens, and `batch_size` is one rank's. The other arguments, and
    set_epoch(), are DistributedSampler's. Without a process group there is one rank.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        batch_size: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ):
        self._lengths = np.asarray(lengths)
        is_numbers = self._lengths.ndim == 1 and self._lengths.dtype.kind in "iu"
        if not is_numbers or not self._lengths.size or self._lengths.min() < 0:
            raise InvalidArgumentError("lengths must list a whole number of tokens for each sample")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InvalidArgumentError(
                f"batch_size must be a whole number from 1, not {batch_size!r}"
            )
        if num_replicas is None:
            num_replicas = dist.get_world_size() if dist.is_initialized() else 1
        if rank is None:
            if num_replicas > 1 and not dist.is_initialized():
                raise InvalidArgumentError("without a process group, num_replicas needs a rank")
            rank = dist.get_rank() if dist.is_initialized() else 0
        if not 0 <= rank < num_replicas:
            raise InvalidArgumentError(f"there is no rank {rank} among {num_replicas}")
        self._lengths = self._lengths.astype(np.int64)
        self.batch_size = batch_size
        samples: Any = range(len(self._lengths))
        super().__init__(samples, num_replicas, rank, shuffle, seed, drop_last)

    def __iter__(self) -> Iterator[int]:
        everyone = DistributedSampler[int](self.dataset, 1, 0, self.shuffle, self.seed)
        everyone.set_epoch(self.epoch)
        order = np.resize(list(everyone), self.total_size)  # Cut short, or filled from its start.
        size = self.batch_size * self.num_replicas
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            yield from batch[deal(self._lengths[batch], self.num_replicas)[self.rank]].tolist()


def deal(lengths: Any, ranks: int) -> Any:
    """A row of places in `lengths` for each rank. The rows' sums are close."""
    each = len(lengths) // ranks
    hands: list[list[int]] = [[] for _ in range(ranks)]
    lightest = [(0, rank) for rank in range(ranks)]
    for place in np.argsort(-lengths, kind="stable").tolist():
        load, rank = heapq.heappop(lightest)
        hands[rank].append(place)
        if len(hands[rank]) < each:
            heapq.heappush(lightest, (load + int(lengths[place]), rank))
    dealt = np.array(hands)
    # The heaviest rank sets the pace. It makes its best swap, while that helps.
    for _ in range(2 * ranks):
        held = lengths[dealt]
        loads = held.sum(axis=1)
        heavy = int(loads.argmax())
        others = np.argsort(loads, kind="stable")[:4]
        moved = held[heavy][None, :, None] - held[others][:, None, :]
        after = np.maximum(loads[heavy] - moved, loads[others][:, None, None] + moved)
        other, give, take = np.unravel_index(after.argmin(), after.shape)
        if after[other, give, take] >= loads[heavy]:
            break
        one, two = (heavy, give), (others[other], take)
        dealt[one], dealt[two] = dealt[two], dealt[one]
    return np.sort(dealt, axis=1)
