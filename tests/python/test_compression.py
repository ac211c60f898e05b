"""Compression between hosts. NCCL_HOSTID makes the hosts, and their traffic goes over loopback."""

import ml_dtypes
import numpy as np
import pytest

import accl
from accl.tuning import Rule
from places import DEVICES, Place, failure_of, world
from ranks import Ranks

PRECISION = {"fp16": 2.0**-11, "bf16": 2.0**-8, "int8": 1 / 250}


def placed(hosts, **settings):
    return Ranks(len(hosts), lambda rank: {"NCCL_HOSTID": hosts[rank], **settings})


@pytest.fixture(scope="module")
def two_hosts():
    with placed("aabb") as ranks:
        yield ranks


def reduce_at_random(me, device, seeds):
    comm, place, results = world(me), Place(device), []
    for seed in seeds:
        random = np.random.default_rng(seed)
        count = int(2 ** random.uniform(0, 19))
        compression = list(PRECISION)[seed % 3]
        scatters = seed % 4 > 1
        op = str(random.choice(["sum", "avg", "premul_sum"]))
        # Far beyond float16's range, at both ends.
        scale = np.float32(10.0 ** random.integers(-30, 30))
        shape = (comm.size, comm.size if scatters else 1, count)
        data = (random.random(shape, np.float32) * 2 - 1) * scale
        options = {"factor": 3} if op == "premul_sum" else {}
        factor = {"sum": 1, "avg": 1 / comm.size, "premul_sum": 3}[op]

        array = place.put(data[comm.rank].ravel())
        out = place.full(count, np.nan) if scatters or seed % 8 > 3 else array
        call = comm.reduce_scatter if scatters else comm.all_reduce
        call(array, out=out, op=op, compression=compression, **options)
        got = place.get(out)

        exact = data[:, comm.rank if scatters else 0].sum(0, np.float64) * factor
        # Each host's sum is rounded, and then each partial sum on the way.
        rounded = comm.size + sum(range(2, comm.size + 1))
        bound = PRECISION[compression] * float(scale) * factor * rounded
        error = np.abs(got - exact).max()
        assert error <= bound, (seed, count, op, error, bound)
        assert count < 100 or error > bound / 1000, f"seed {seed} was not compressed"
        results.append(None if scatters else hash(tuple(got[:: count // 500 + 1].tolist())))
    return results


@pytest.mark.parametrize("device", DEVICES)
def test_results_are_within_the_rounding_and_alike_on_all_ranks(two_hosts, device):
    results = two_hosts.run(reduce_at_random, device, range(48))
    assert all(result == results[0] for result in results)


def feed_back_at_random(me, device, seeds):
    """The results so far and all ranks' errors add up to the true sums, under changing plans."""
    comm, place = world(me), Place(device)
    for seed in seeds:
        random = np.random.default_rng(seed)
        count, scatters = int(2 ** random.uniform(0, 18)), seed % 2
        compression, op = ("int8", "int8", "bf16")[seed % 3], str(random.choice(["sum", "avg"]))
        collective = "reduce_scatter" if scatters else "all_reduce"
        blocks = comm.size if scatters else 1
        feedback, missing = accl.ErrorFeedback(blocks * count), np.zeros(count)
        for _ in range(4):
            offers = comm.candidates(collective, 4 * count, cuda=False)
            algorithm = random.choice(
                [o.algorithm for o in offers if "flat" not in o.algorithm] or [None]
            )
            slice_bytes = 4096 << int(random.integers(3, 9))
            comm.set_rules([Rule(collective, algorithm=algorithm, slice_bytes=slice_bytes)])
            # Of one magnitude, so that no error is dropped as stale, however short its run.
            data = random.uniform(1, 2, (comm.size, blocks, count)).astype(np.float32)
            array, out = place.put(data[comm.rank].ravel()), place.full(count, np.nan)
            call = getattr(comm, collective)
            call(array, out=out, op=op, compression=compression, feedback=feedback)
            missing += data[:, comm.rank * scatters].sum(0, np.float64)
            missing -= place.get(out).astype(np.float64) * (comm.size if op == "avg" else 1)
        comm.set_rules([])
        carried = feedback.values.copy()
        comm.all_reduce(carried)
        carried = carried.reshape(blocks, count)[comm.rank * scatters]
        np.testing.assert_allclose(carried, missing, rtol=0, atol=2e-5, err_msg=f"seed {seed}")
        assert count < 100 or np.abs(carried).max() > 1e-3, f"seed {seed} was not compressed"


@pytest.mark.parametrize("device", DEVICES)
def test_error_feedback_loses_nothing(two_hosts, device):
    two_hosts.run(feed_back_at_random, device, range(18))


def sums_with_feedback(me, steps):
    feedback = accl.ErrorFeedback(steps.shape[-1])
    sums = steps[:, me.rank].copy()
    for array in sums:
        world(me).all_reduce(array, compression="int8", feedback=feedback)
        assert np.isfinite(feedback.values).all()
    return sums


def test_values_below_a_step_of_int8_arrive_in_the_end(two_hosts):
    steps = np.full((100, 4, 2048), 1e-3, np.float32)
    steps[..., ::16] = 1
    assert not two_hosts.run(sum_of, steps[0], "int8")[0][1::16].any()
    mean = two_hosts.run(sums_with_feedback, steps)[0].mean(0)
    np.testing.assert_allclose(mean[1::16], 4e-3, rtol=0.1)


@pytest.mark.parametrize("spike", [1e3, 1e30, 8e37])
def test_an_overflow_does_not_reach_the_next_call(two_hosts, spike):
    steps = np.random.default_rng(4).uniform(-1, 1, (4, 4, 4096)).astype(np.float32)
    steps[1] *= np.float32(spike)
    steps[1, 0, 5], steps[1, 3, 3000], steps[3] = np.inf, np.nan, 0
    for sums in two_hosts.run(sums_with_feedback, steps):
        assert np.isposinf(sums[1, 5]) and np.isnan(sums[1, 3000])
        np.testing.assert_allclose(sums[2], steps[2].sum(0), rtol=0, atol=8 / 250)
        assert not sums[3].any()


def misuse_feedback(me):
    array, feedback = np.ones(8, np.float32), accl.ErrorFeedback(8)
    int8 = {"compression": "int8", "feedback": feedback}
    cases = {
        "is for 8 elements, but the input has 4": (array[:4], int8),
        "error feedback needs a compression": (array, {"feedback": feedback}),
        "one array, not a list": ([array, array.copy()], int8),
        "must be an accl.ErrorFeedback, not numpy.ndarray": (array, int8 | {"feedback": array}),
    }
    for message, (given, options) in cases.items():
        with pytest.raises(accl.InvalidArgumentError, match=message):
            world(me).all_reduce(given, **options)
    with pytest.raises(accl.InvalidArgumentError, match="must not be negative"):
        accl.ErrorFeedback(-1)


def test_bad_feedback_is_refused(two_hosts):
    two_hosts.run(misuse_feedback)


@pytest.mark.parametrize(
    ("hosts", "algorithm"),
    [("abcab", "auto"), ("abc", "ring"), ("abc", "halving"), ("abc", "tree")],
)
def test_uneven_hosts_and_every_algorithm(hosts, algorithm):
    with placed(hosts, ACCL_ALGO=algorithm) as ranks:
        results = ranks.run(reduce_at_random, "cpu", range(100, 116))
        ranks.run(feed_back_at_random, "cpu", range(100, 112))
    assert all(result == results[0] for result in results)


def sum_of(me, rows, compression, op="sum"):
    array = rows[me.rank].copy()
    world(me).all_reduce(array, op, compression=compression)
    return array


def test_only_the_hosts_sums_and_their_total_are_rounded(two_hosts):
    rows = np.random.default_rng(1).standard_normal((4, 70_001), np.float32)

    def rounded(values):
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)

    wanted = rounded(rounded(rows[0] + rows[1]) + rounded(rows[2] + rows[3]))
    for got in two_hosts.run(sum_of, rows, "bf16"):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("compression", PRECISION)
def test_infinities_and_nans_arrive_and_spare_their_neighbours(two_hosts, compression):
    rows = np.full((4, 6), 126 * 2.0**40, np.float32)
    rows[0, 0], rows[3, 1], rows[2, 2] = np.inf, -np.inf, np.nan
    for got in two_hosts.run(sum_of, rows, compression):
        np.testing.assert_array_equal(got, [np.inf, -np.inf, np.nan, *[126 * 2.0**42] * 3])


@pytest.mark.parametrize(
    ("dtype", "op"), [("float64", "sum"), ("int32", "sum"), ("float32", "max")]
)
def test_other_types_and_ops_stay_exact(two_hosts, dtype, op):
    rows = np.random.default_rng(2).integers(2**20, 2**21, (4, 1000)).astype(dtype)
    for got in two_hosts.run(sum_of, rows, "bf16", op):
        np.testing.assert_array_equal(got, getattr(rows, op)(0))


def test_one_host_stays_exact():
    rows = np.random.default_rng(3).standard_normal((2, 1000), np.float32)
    with Ranks(2) as ranks:
        for got in ranks.run(sum_of, rows, "fp16"):
            np.testing.assert_array_equal(got, rows[0] + rows[1])


def fail_with(me, compressions):
    with accl.Communicator.from_env() as comm:
        array = np.ones(1000, np.float32)
        return failure_of(lambda: comm.all_reduce(array, compression=compressions[me.rank]))


def test_ranks_that_compress_differently_get_an_error(two_hosts):
    for failure in two_hosts.run(fail_with, ["bf16", None, "bf16", "bf16"]):
        assert failure.kind is accl.MismatchError
        assert "compression none" in failure.message
        assert "compression bf16" in failure.message


def test_an_unknown_compression_lists_the_known(two_hosts):
    for failure in two_hosts.run(fail_with, ["fp8"] * 4):
        assert "compression must be one of none, fp16, bf16, int8, not 'fp8'" in failure.message
