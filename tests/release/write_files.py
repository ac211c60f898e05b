"""Has the installed ACCL write one small file of each format, without this machine's names.

    PYTHONPATH=tests python tests/release/write_files.py FOLDER

Run it with a release's own Python, once. Its files are never written again.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import accl
import release_files as files
from accl import cli
from accl.tune import profile
from accl.tuning import Rule

SOURCE = Path(accl.__file__).parents[1]  # The release must be an editable install.
XML = """<system version="1">
<cpu numaid="0" affinity="0000000f"><pci busid="0000:10:00.0" class="0x060400">
  <pci busid="0000:1b:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16">
    <gpu dev="0"><nvlink target="0000:c0:00.0" count="12" tclass="0x068000"/></gpu></pci>
  <pci busid="0000:1c:00.0" class="0x020700"><nic><net name="mlx5_0" speed="200000"/></nic></pci>
</pci></cpu>
<cpu numaid="1" affinity="000000f0"><pci busid="0000:81:00.0" class="0x030200">
  <gpu dev="1"><nvlink target="0000:c0:00.0" count="12" tclass="0x068000"/></gpu></pci></cpu>
</system>"""
# Which rules a search finds depends on the machine, so these have every knob instead.
RULES = [
    Rule("all_reduce", min_bytes=4096, max_bytes=8191, algorithm="flat:ring", channels=2),
    Rule("all_gather", min_bytes=1 << 20, slice_bytes=1 << 16, connections=2),
    Rule("gather", min_bytes=1 << 20, channels=4, socket_buffer_bytes=1 << 17),
]


def run(words, *more, module="accl", **env):
    command = [sys.executable, "-m", module, *words.split(), *map(str, more)]
    env = os.environ | files.LOOPBACK | {"ACCL_PROFILE": "none"} | env
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def scrub(file):
    text = file.read_text()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    for pattern, neutral in {
        re.escape(model): "Example CPU",
        f'"{re.escape(socket.gethostname())}"': '"a"',
        re.escape(os.uname().release): "6.1.0",
        r'"(host|machine)": \d+': r'"\1": 1',
        r'"clock": "[^"]*"': '"clock": "1"',
        r'"/[^"]*"': '"/example"',
    }.items():
        text = re.sub(pattern, neutral, text)
    file.write_text(text)


def write(folder, scratch):
    (scratch / "switch.xml").write_text(XML)
    machines = {"mesh": SOURCE / "docs/pictures/six-gpus.txt", "switch": scratch / "switch.xml"}
    for name, source in machines.items():
        (folder / f"{name}.json").write_text(run("topo --json", source))
        (folder / f"{name}.setting").write_text(run("topo --setting", source))
    (folder / "plan.json").write_text(run(files.PLAN, folder / "mesh.json"))

    tuned = folder / "profile.json"
    run("tune --np 2 --device cpu --budget 5 -e 4K -o", tuned, ACCL_TRANSPORT="tcp")
    profile.save(tuned, [profile.Cluster(profile.load(tuned)[0].shape, RULES)])

    doctor = json.loads(run(files.DOCTOR, **files.DOCTOR_SETTINGS))
    for rank in doctor["ranks"]:
        rank["working_interfaces"] = rank["usable_interfaces"]
    (folder / "doctor.json").write_text(json.dumps(doctor) + "\n")

    run(files.SWEEP, folder / "sweep.json")
    run("bench train --np 2 --model bert-tiny --against gloo -w 1 -n 2 -J", folder / "train.json")
    narrowed = "--collective all_gather -d float -e 8K --seconds 0.001 --repeats 1"
    run(f"bench report --bed host-2,pcie-8,drop-in {narrowed} -o", scratch / "report")
    unread = shutil.ignore_patterns("*.log", "*.png", "*.md")
    shutil.copytree(scratch / "report", folder / "report", ignore=unread)

    torchrun = "--nproc-per-node 2 --master-addr 127.0.0.1"
    example = f"{SOURCE}/examples/elastic.py --steps 3 {files.TRAINING}"
    run(f"{torchrun} {example}", folder / "elastic.pt", module="torch.distributed.run")

    flags = files.flags_of(cli.build_parser())
    collectives = [name for name in flags if flags[name] == flags["bench all_reduce"]]
    names = {
        "collectives": [name.split()[1] for name in collectives],
        "flags": {
            k: v for k, v in flags.items() if k not in collectives or k == "bench all_reduce"
        },
        "python": accl.__all__,
    }
    (folder / "names.json").write_text(json.dumps(names) + "\n")

    files.run_failing_job(folder / "job")
    for file in folder.rglob("*.json"):
        scrub(file)
    run("trace", folder / "job", "-o", folder / "merged-trace.json")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    (target / "job").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        write(target, Path(temporary))
