"""Runs Horovod's own parallel tests and examples on ACCL, from a checkout of Horovod."""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from suite_cases import CANNOT_PASS, EXAMPLES, TESTS, Example

HERE = Path(__file__).parent
ENVIRONMENT = {
    "ACCL_TIMEOUT": "120",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PMIX_MCA_ptl_tcp_if_include": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def launch(arguments: argparse.Namespace, folder: str, *words: object) -> tuple[bool, str]:
    """Runs Python on each rank, as a user would. Returns whether it succeeded, and its output."""
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    mpirun += ["--timeout", str(arguments.timeout), "-np", str(arguments.np)]
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [*mpirun, sys.executable, "-m", "accl", "run", sys.executable, *map(str, words)],
        cwd=folder,
        env=os.environ | ENVIRONMENT | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return result.returncode == 0, result.stdout


def run_tests(arguments: argparse.Namespace, file: str) -> dict[str, tuple[str, str]]:
    """Each test's verdict and its reason. A test fails if it does on any rank."""
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.checkout / "test" / "parallel" / file
        options = ["-c", os.devnull, "-p", "no:cacheprovider", "-p", "suite_plugin", "--tb=short"]
        ended_well, output = launch(
            arguments, folder, "-m", "pytest", path, *options, "-k", arguments.k
        )
        ranks = [json.loads(one.read_text()) for one in Path(folder).glob("outcomes-*.json")]
    if not ended_well or len(ranks) < arguments.np:
        print(output[-4000:])
        return {file: ("FAILED", "the job did not end well")}
    results = {}
    for test in ranks[0]:
        order = ["failed", "passed", "skipped"].index
        verdict, reason, *trace = min((rank[test] for rank in ranks), key=lambda one: order(one[0]))
        if verdict == "failed":
            why = next((why for text, why in CANNOT_PASS.items() if re.search(text, reason)), None)
            verdict, reason = ("cannot pass", why) if why else ("FAILED", reason.splitlines()[0])
        if verdict == "FAILED":
            print(f"FAILED {test}\n{trace[0][-2000:]}")
        results[test] = verdict, reason
    return results


def run_example(arguments: argparse.Namespace, example: Example) -> tuple[str, str]:
    source = (arguments.checkout / "examples" / example.path).read_text()
    for old, new in (*example.ported, *example.shortened):
        source = source.replace(old, new)
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, Path(example.path).name)
        script.write_text(source)
        words = HERE / "suite_example.py", script, *example.arguments.split()
        ended_well, output = launch(arguments, folder, *words)
    if not ended_well:
        print(output[-4000:])
        return "FAILED", example.path
    return "passed", "without a call that Keras 3 has dropped" if example.ported else "unedited"


def main() -> int:
    parser = argparse.ArgumentParser(
        "tools/horovod-suite",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("checkout", type=lambda text: Path(text).resolve(), help="of Horovod")
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="of files' names")
    parser.add_argument("-k", default="", help="pytest's choice of tests")
    parser.add_argument("--np", type=int, default=2, help="ranks")
    parser.add_argument("--timeout", type=int, default=1800, help="seconds for one file")
    arguments = parser.parse_args()
    if not (arguments.checkout / "test" / "parallel").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout of Horovod: it has no test/parallel")

    totals = {"tests": collections.Counter(), "examples": collections.Counter()}
    for file in filter(arguments.pattern.search, TESTS):
        results = run_tests(arguments, file).values()
        totals["tests"].update(results)
        counts = collections.Counter(verdict for verdict, _ in results)
        print(f"{file}: {', '.join(f'{count} {verdict}' for verdict, count in counts.items())}")
    for example in EXAMPLES:
        if arguments.pattern.search(f"examples/{example.path}"):
            result = run_example(arguments, example)
            totals["examples"][result] += 1
            print(f"examples/{example.path} {example.arguments}: {result[0]}")
    for title, counts in totals.items():
        print(f"{counts.total()} {title}")
        for (verdict, reason), count in sorted(counts.items()):
            print(f"{count:5} {verdict}{': ' * bool(reason)}{reason}")
    verdicts = [verdict for counts in totals.values() for verdict, _ in counts]
    return 1 if "FAILED" in verdicts or not verdicts else 0


sys.exit(main())
