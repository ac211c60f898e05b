"""train.BalancedSampler, beside DistributedSampler."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import accl
from accl import train

LENGTHS = torch.empty(1003).log_normal_(4.8, 0.8, generator=torch.Generator().manual_seed(0))
LENGTHS = LENGTHS.clamp(1, 1024).long().tolist()


def steps(make, ranks, batch_size, epoch=0):
    """For each step, each rank's indices."""
    samplers = [make(num_replicas=ranks, rank=rank) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    loaders = [
        DataLoader(range(len(LENGTHS)), batch_size, sampler=each, collate_fn=list)
        for each in samplers
    ]
    assert all(len(list(each)) == len(each) for each in samplers)
    return list(zip(*loaders, strict=True))


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True, "seed": 3}, {"shuffle": False}], ids=str
)
@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 8), (4, 8), (7, 1)])
def test_each_global_batch_keeps_its_samples(ranks, batch_size, options):
    ours = steps(
        lambda **k: train.BalancedSampler(LENGTHS, batch_size, **k, **options), ranks, batch_size, 2
    )
    theirs = steps(lambda **k: DistributedSampler(LENGTHS, **k, **options), ranks, batch_size, 2)
    for mine, other in zip(ours, theirs, strict=True):
        assert np.shape(mine) == np.shape(other)
        assert sorted(np.ravel(mine)) == sorted(np.ravel(other))


def test_the_tokens_are_even():
    def excess(make):
        tokens = np.array(LENGTHS)[np.array(steps(make, 8, 8)[:-1])].sum(axis=2)
        return tokens.max(axis=1).sum() / tokens.mean(axis=1).sum()

    assert excess(lambda **k: DistributedSampler(LENGTHS, **k)) > 1.3
    assert excess(lambda **k: train.BalancedSampler(LENGTHS, 8, **k)) < 1.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": []}, "lengths"),
        ({"lengths": [1.5]}, "lengths"),
        ({"lengths": [-1]}, "lengths"),
        ({"batch_size": 0}, "batch_size"),
        ({"num_replicas": 2}, "needs a rank"),
        ({"num_replicas": 2, "rank": 2}, "no rank 2"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(accl.InvalidArgumentError, match=message):
        train.BalancedSampler(**{"lengths": [1], "batch_size": 1} | arguments)
