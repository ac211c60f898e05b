from xml.etree import ElementTree

import pytest

from accl.cli import build_parser
from accl.cli.bench.sweep import make_options
from accl.sizes import parse_size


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
        ("all_reduce --matmul", "--matmul needs --device cuda"),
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
        ("all_reduce --plot plot.gif", ".png, .svg or .pdf"),
        ("all_gather --compression bf16", "is for all_reduce and reduce_scatter"),
        ("all_reduce --compression bf16 -d half", "of float"),
        ("all_reduce --compression bf16 -o max", "with sum"),
        ("all_reduce --compression bf16 --api torch", "needs --api python or native"),
        ("all_reduce --against uncompressed", "needs --compression"),
    ],
)
def test_bad_flags_are_explained(bench, words, message):
    report = bench(words)
    assert report.status != 0
    assert message in report.err
    assert not report.out


def test_a_size_is_written_as_any_command_has_taken_it():
    texts = ("0", "8B", "1.", "1.5k", "2 MiB", "3gb", "1T", "9007199254740993")
    sizes = [0, 8, 1, 1536, 2 << 20, 3 << 30, 1 << 40, 2**53 + 1]
    assert [parse_size(text) for text in texts] == sizes


def test_a_sweep_is_drawn(bench, tmp_path):
    plot = tmp_path / "sweep.svg"
    report = bench(f"broadcast -t 2 -b 0 -e 2K -i 1K -n 1 --only in-place --plot {plot}")
    assert (report.status, report.json["version"]) == (0, 1)
    texts = set(ElementTree.parse(plot).getroot().itertext())
    assert {"broadcast, 2 ranks, cpu", "float, root 0, in place", "2 KiB", "accl"} <= texts
