"""`accl run` as a stand-in for the command itself."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import accl
from accl.cli import build_parser

RUN = [sys.executable, "-m", "accl", "run"]


def run(*command, cwd=None, **env):
    return subprocess.run(
        [*RUN, *command],
        env={**os.environ, **env},
        cwd=cwd,
        input="from standard input",
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=60,
    )


@pytest.mark.parametrize("before", [[], ["--"], ["--via", "torch", "--"]])
def test_arguments_arrive_as_they_are(before):
    words = ["--via", "plugin", "--", "-h", "", "a b", "$HOME", "*", "'", "é\udcff", "--"]
    result = run(*before, "printf", "%s|", *words, ACCL_LOG="none")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "".join(f"{word}|" for word in words)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(["--", "-h", "--v", "--via", "--=", "-"]) | st.text("-=hv@ 1")))
@example(["--=x"])
def test_no_argument_of_the_command_is_read_as_ours(words):
    arguments = build_parser().parse_args(["run", "job", *words])
    assert (arguments.via, arguments.command) == ("torch", ["job", *words])


def test_command_takes_over_the_process():
    reader, writer = os.pipe()  # As mpirun and Slurm hand their ranks a descriptor.
    command = [*RUN, "bash", "-c", f"echo $$ >&{writer}; exit 7"]
    with subprocess.Popen(command, pass_fds=[writer]) as job:
        os.close(writer)
        assert job.wait(60) == 7
    with os.fdopen(reader) as pipe:
        assert int(pipe.read()) == job.pid


def test_input_and_signals_reach_the_command():
    result = run("sh", "-c", "cat; kill -PIPE $$")
    assert (result.stdout, result.returncode) == ("from standard input", -signal.SIGPIPE)


def test_only_the_switch_the_watcher_and_horovods_folder_are_added_to_the_environment():
    show = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    plain = json.loads(subprocess.check_output(show, env=dict(os.environ), timeout=60))
    ours = json.loads(run(*show, ACCL_ENABLE="0").stdout)
    folder, *rest = ours.pop("PYTHONPATH").split(":", 1)
    assert folder.endswith("horovod/_path")
    assert "".join(rest) == plain.pop("PYTHONPATH", "")
    assert ours == {**plain, "ACCL_ENABLE": "1", "_ACCL_RUN": ours["_ACCL_RUN"]}


@pytest.fixture
def folder(tmp_path):
    for name, content, mode in [
        ("train.py", b"print(1)\n", 0o644),
        ("orphan", b"#!/no/such/python\n", 0o755),
        ("foreign", b"\x7fELF\0\0\0\0", 0o755),
        ("bare script", b'echo "$ACCL_ENABLE $1"\n', 0o755),
    ]:
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(mode)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "status", "reason"),
    [
        ("no-such-command", 127, "command not found"),
        ("train.py", 127, "put ./ or its interpreter before it"),
        ("A=1", 127, "Set variables before"),
        ("./orphan", 127, "the interpreter that it names"),
        ("./train.py", 126, "Permission denied"),
        ("./foreign", 126, "Exec format error"),
        ("/", 126, "Permission denied"),
    ],
)
def test_command_that_cannot_run(folder, command, status, reason):
    result = run(command, cwd=folder)
    assert result.returncode == status
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"accl: error: cannot run {command!r}") and reason in line


def test_script_with_no_interpreter_line_gets_the_shell(folder):
    assert run("./bare script", "a b", cwd=folder).stdout == "1 a b\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "name a command"), ([""], "name a command"), (["--via", "mpi", "true"], "libnccl")],
)
def test_bad_usage(words, message):
    result = run(*words)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]


def test_torch_that_would_not_load_accl_is_an_error():
    result = run("true", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert result.returncode == 1 and "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in result.stderr


@pytest.mark.parametrize("command", ["python3", "torchrun", "by-env"])
def test_another_python_with_torch_but_without_accl_is_an_error(tmp_path, command):
    venv.create(tmp_path, symlinks=True)
    for name, python in [("torchrun", tmp_path / "bin/python"), ("by-env", "/usr/bin/env python3")]:
        (tmp_path / "bin" / name).write_text(f"#!{python}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (packages,) = tmp_path.glob("lib/*/site-packages")

    def run_there():
        path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        return run(command, "-c", "", PATH=path, PYTHONPATH="")

    assert run_there().returncode == 0  # It may be a launcher that starts other Pythons.
    (packages / "torch.py").touch()
    refused = run_there()
    assert refused.returncode == 1 and f"runs in {tmp_path}/bin/python" in refused.stderr
    (packages / "accl_torch_autoload.py").touch()
    assert run_there().returncode == 0


def test_enable_without_torch_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed", None)
    with pytest.raises(accl.UnsupportedError, match="needs torch"):
        accl.enable()
    assert "ACCL_ENABLE" not in os.environ
