"""Loads libraries as JAX's CUDA plugin does, and says which NCCL it would then call."""

import ctypes
import re
from pathlib import Path

from jax_plugins import xla_cuda13

xla_cuda13._load_nvidia_libraries()
nccl = ctypes.CDLL("libnccl.so.2")  # XLA opens it by this name.
version = ctypes.c_int()
assert nccl.ncclGetVersion(ctypes.byref(version)) == 0
plugin = Path(xla_cuda13._get_library_path()).read_bytes()
names = {name.decode() for name in re.findall(rb"\0(p?nccl[A-Z]\w+)(?=\0)", plugin)}
assert "ncclCommQueryProperties" in names
print(f"NCCL {version.value}, lacking {sorted(name for name in names if not hasattr(nccl, name))}")
