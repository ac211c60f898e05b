import pytest

from accl.bench.options import make_options
from accl.cli import build_parser


def parse(words):
    return make_options(build_parser().parse_args(["bench", *words.split()]), None)


def test_defaults_and_spellings_are_those_of_nccl_tests():
    options = parse("alltoall_perf")
    assert (options.collective, options.sizes) == ("all_to_all", (32 << 20,))
    assert (options.iterations, options.warmups, options.checks) == (20, 1, 1)
    assert parse("all_reduce_perf --minbytes 8 --maxbytes 1k --stepfactor 8").sizes == (8, 64, 512)
    assert parse("allgather -b 0 -e 2.5M").sizes == (0, 1 << 20, 2 << 20)
    options = parse("reduce -t 2 -g 2 -d all -o all -r all --only in-place")
    assert (options.ranks, options.device, len(options.trials)) == (4, "cuda", 12 * 6 * 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("all_reduce -b 12Q", "not a size"),
        ("all_reduce -b 2M -e 1M", "is above -e"),
        ("all_reduce -b 0 -f 2", "-f needs -b above 0"),
        ("all_reduce -i 0", "-i must be above 0"),
        ("all_reduce -b 1 -i 1", "raise -i"),
        ("all_reduce -n 0", "not a whole number"),
        ("all_reduce -n 5 --seconds 1", "not both"),
        ("all_reduce -d float33", "bfloat16"),
        ("all_reduce -o band", "no meaning"),
        ("broadcast --np 2 -r 2", "the ranks are 0 to 1"),
        ("all_reduce --against rccl", "gloo, mpi, nccl"),
        ("all_reduce --against nccl --device cpu", "needs --device cuda"),
        ("all_reduce --against mpi -t 2", "use --np"),
        ("all_reduce -G 2 --device cpu", "-G needs --device cuda"),
        ("all_reduce --setting nccl:A=1", "needs --against nccl"),
        ("all_reduce --wire-rate 2gbit", "--netns"),
        ("all_reduce --np 2 --netns accl-none-a,accl-none-b", "cannot enter"),
        ("all_reduce -g 2 --against nccl --nccl-lib /none/libnccl.so.2", "cannot read NCCL"),
        ("all_reduce -J /none/results.json", "cannot write"),
    ],
)
def test_bad_flags_are_explained(bench, words, message):
    report = bench(words)
    assert report.status != 0
    assert message in report.err
    assert not report.out
