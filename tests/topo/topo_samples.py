"""Made-up machines, in the formats that users bring."""

import contextlib
import io
import itertools
from types import SimpleNamespace

from accl.cli import main

# Six GPUs on two sockets: two triangles of NVLinks, joined GPU to GPU.
MESH = """\
\tGPU0\tGPU1\tGPU2\tGPU3\tGPU4\tGPU5\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV2\tNV1\tNV1\tSYS\tSYS\tPIX\tSYS\t0-7,16-23\t0\t\tN/A
GPU1\tNV2\t X \tNV1\tSYS\tNV1\tSYS\tPIX\tSYS\t0-7,16-23\t0\t\tN/A
GPU2\tNV1\tNV1\t X \tSYS\tSYS\tNV2\tPHB\tSYS\t0-7,16-23\t0\t\tN/A
GPU3\tNV1\tSYS\tSYS\t X \tNV2\tNV1\tSYS\tPXB\t8-15,24-31\t1\t\tN/A
GPU4\tSYS\tNV1\tSYS\tNV2\t X \tNV1\tSYS\tPXB\t8-15,24-31\t1\t\tN/A
GPU5\tSYS\tSYS\tNV2\tNV1\tNV1\t X \tSYS\tNODE\t8-15,24-31\t1\t\tN/A
NIC0\tPIX\tPIX\tPHB\tSYS\tSYS\tSYS\t X \tSYS
NIC1\tSYS\tSYS\tSYS\tPXB\tPXB\tNODE\tSYS\t X

Legend:

  X    = Self
  SYS  = Across sockets
  NV#  = A bundle of # NVLinks

NIC Legend:

  NIC0: mlx5_0
  NIC1: mlx5_1
"""
MESH_LANES = {
    (0, 1): 2,
    (0, 2): 1,
    (0, 3): 1,
    (1, 2): 1,
    (1, 4): 1,
    (2, 5): 2,
    (3, 4): 2,
    (3, 5): 1,
    (4, 5): 1,
}

DUMP = """\
<system version="1">
  <cpu numaid="0" affinity="00000003,0000000f">
    <pci busid="0000:10:00.0" class="0x060400">
      <pci busid="0000:1B:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="1">
          <nvlink target="0000:81:00.0" count="4" tclass="0x030200"/>
          <nvlink target="0000:1b:00.0" count="8" tclass="0x030200"/>
        </gpu>
      </pci>
      <pci busid="0000:1c:00.0" class="0x020700" link_speed="" link_width="0">
        <nic><net name="mlx5_0" speed="200000"/></nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="000000f0">
    <pci busid="0000:81:00.0" class="0x030200">
      <gpu dev="0"><nvlink target="0000:1b:00.0" count="4" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:82:00.0" class="0x030000" vendor="0x1a03"/>
    <nic><net name="eth0" speed="100000"/></nic>
  </cpu>
</system>
"""


def matrix(labels, cell, titles="", tail=lambda place: ""):
    """`cell(i, j)` is asked for i < j."""
    lines = ["\t".join(["", *labels, titles])]
    for i, label in enumerate(labels):
        cells = [" X " if i == j else cell(min(i, j), max(i, j)) for j in range(len(labels))]
        lines.append("\t".join([label, *cells, tail(i)]))
    return "\n".join(lines) + "\n"


def gpu_matrix(count, cell, *rest):
    return matrix([f"GPU{i}" for i in range(count)], cell, *rest)


def mesh_matrix(count, lanes):
    return gpu_matrix(count, lambda i, j: f"NV{lanes[i, j]}" if (i, j) in lanes else "SYS")


def pairs(count):
    return list(itertools.combinations(range(count), 2))


def lanes_of(machine):
    return {(link.source, link.target): link.lanes for link in machine.links}


def accl(*arguments):
    """Runs the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())
