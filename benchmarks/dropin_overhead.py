"""What libnccl.so.2 adds to a call of the core: `python benchmarks/dropin_overhead.py`."""

import os
import subprocess
import tempfile
from pathlib import Path

from accl import _paths

SOURCE = Path(__file__).resolve().with_suffix(".cpp")


def main() -> None:
    libraries = _paths.lib_dir()
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, SOURCE.stem)
        includes = [f"-I{_paths.include_dir()}", f"-I{SOURCE.parents[1] / 'csrc/bindings/nccl'}"]
        links = [f"-L{libraries}", "-laccl", "-l:libnccl.so.2", f"-Wl,-rpath,{libraries}"]
        compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2"]
        subprocess.run([*compiler, *includes, SOURCE, *links, "-o", program], check=True)
        subprocess.run([program], env={**os.environ, "LD_LIBRARY_PATH": str(libraries)}, check=True)


if __name__ == "__main__":
    main()
