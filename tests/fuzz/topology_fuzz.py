"""The topology readers: nvidia-smi's text, NCCL's XML and our JSON. tools/fuzz runs it."""

import json
import os
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["accl"]):
    from accl import InvalidArgumentError, _core
    from accl.topo.files import load
    from accl.topo.picture import draw_machine
    from accl.topo.stored import to_json
    from accl.topo.summary import summary

sys.path.append(str(Path(__file__).parents[1] / "topo"))
from topo_samples import DUMP, MESH

FILE = Path(f"/proc/self/fd/{os.memfd_create('topology')}")


def read(data: bytes):
    FILE.write_bytes(data)
    return load(FILE)


def stored(machine) -> bytes:
    return json.dumps(to_json(machine)).encode()


def seeds() -> list[bytes]:
    texts = [MESH.encode(), MESH.expandtabs().encode(), DUMP.encode()]
    return [*texts, MESH.encode("utf-16"), *(stored(read(text)) for text in texts)]


def try_input(data: bytes) -> None:
    """A file is refused with our error, or all that is done with a machine works on it."""
    try:
        machine = read(data)
    except InvalidArgumentError:
        return
    assert stored(read(stored(machine))) == stored(machine)
    summary(machine).encode()
    draw_machine(machine, "fuzz")
    _core.explain("all_reduce", 1024, "float32", machine.setting(assumed=True), 1, 1, False)


if __name__ == "__main__":
    for flag in sys.argv:
        if flag.startswith("--seeds="):
            for number, seed in enumerate(seeds()):
                Path(flag.removeprefix("--seeds="), f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, try_input)
    atheris.Fuzz()
