"""A DeviceMesh's failure is told by global rank and dimension, in ACCL's and in torch's records."""

import json
import os
import pickle
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ranks import Ranks
from watching import command


def break_the_mesh(me, prefix):
    os.environ.update(TORCH_FR_BUFFER_SIZE="100", TORCH_FR_DUMP_TEMP_FILE=prefix)
    dist.init_process_group("accl")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for _ in range(120):
        dist.all_gather([torch.ones(3), torch.ones(3)], torch.ones(3), mesh.get_group("dp"))
    (dist.send if me.rank < 2 else dist.recv)(torch.ones(2), me.rank ^ 2, mesh.get_group("dp"))
    failure = None
    try:
        dist.all_reduce(torch.ones(4 + (me.rank == 3)), group=mesh.get_group("tp"))
    except dist.DistBackendError as error:
        failure = str(error), error.ranks, error.global_ranks, error.__traceback__.tb_lineno
    c10d = torch._C._distributed_c10d
    return failure, c10d._dump_fr_trace(), json.loads(c10d._dump_fr_trace_json(onlyActive=True))


def analyse(folder):
    """The collectives that torch's analyser finds fault with."""
    analyser = pytest.importorskip("torch.distributed.flight_recorder.fr_trace")
    with mock.patch.object(sys, "argv", ["torchfrtrace"]):
        analyser.main([str(folder), "--prefix", "rank_", "--output", str(folder / "found")])
    _, found = pickle.loads((folder / "found").read_bytes())
    assert len(found.collectives) > 100
    return [one for one in found.collectives if not one.pass_check]


@pytest.mark.slow
def test_the_rank_the_dimension_and_the_line_come_first(tmp_path, capsys):
    with Ranks(4, {"ACCL_DUMP_DIR": str(tmp_path / "dumps")}) as ranks:
        results = ranks.run(break_the_mesh, str(tmp_path / "exit/rank_"))
        assert [outcome.exit_code for outcome in ranks.exit()] == [0] * 4
    text, local, global_ranks, line = results[2][0]
    site = f"test_torch_diagnosis.py:{line} in break_the_mesh"
    assert re.search(r'"mesh_tp": rank 2 .* passed 4 elements, rank 3 .* passed 5 elements', text)
    assert site in text and (local, global_ranks) == ((0, 1), (2, 3))

    exported = tmp_path / "exported"
    out = command(capsys, "verdict", tmp_path / "dumps", "--torch-traces", exported)[1]
    first, second, *_ = out.splitlines()
    assert re.match(r'rank 3 \(.*\) passed 5 elements to all_reduce #1 in group "mesh_tp"', first)
    assert site in second

    (tmp_path / "asked").mkdir()
    for rank, (_, dump, active) in enumerate(results):
        (tmp_path / f"asked/rank_{rank}").write_bytes(dump)
        entries = pickle.loads(dump)["entries"]
        assert len(entries) == 100 and entries[-1]["frames"][0]["line"] == line
        assert active["entries"] == [] and len(active["pg_config"]) >= 2
    assert sorted(file.name for file in (tmp_path / "exit").iterdir()) == ["rank_2", "rank_3"]
    for folder in (tmp_path / "asked", exported):
        (wrong,) = analyse(folder)
        assert wrong.pg_desc.endswith(":mesh_tp") and wrong.collective_name == "nccl:all_reduce"
        found = (one.type_of_mismatch.state.name for one in wrong.mismatch_collectives.values())
        assert list(found) == ["SIZE_OR_SYNTAX_MISMATCH"]
