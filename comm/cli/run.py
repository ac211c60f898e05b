"""`accl run`: sets the environment that puts a job on ACCL, and replaces itself with the job."""

import argparse
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from accl import launcher, setting
from accl._paths import lib_dir
from accl.cli import watcher
from accl.errors import InvalidArgumentError, UnsupportedError
from accl.horovod import redirect
from accl_torch_autoload import SWITCH, accelerations

DROP_IN = "libnccl.so.2"
PLUGIN = "libnccl-net-accl.so"
PLUGIN_NAME = "ACCL"  # What the plugin calls its network.
LONGEST_PLUGIN_PATH = 254  # NCCL passes over a longer one, and says so only at NCCL_DEBUG=INFO.
CANNOT_RUN, NOT_FOUND = 126, 127  # A shell's exit statuses.
OUTER_LAUNCHERS = ("mpirun", "mpiexec", "srun")  # They go before `accl run`.

Environment = dict[str, str]

WHY_UNUSED = {
    "torch": "it made no torch.distributed group for nccl or gloo, in a Python that has ACCL",
    "libnccl": "it made no NCCL communicator, or has NCCL linked in statically",
    "plugin": "NCCL made no connection to another host",
}

_PYTHON = re.compile(r"python[0-9.]*t?")
_ASK_FOR_ACCL = """
import sys
sys.path = list(filter(None, sys.path))  # Less the current folder, which -c adds.
from importlib.util import find_spec
if find_spec("torch") and not find_spec("accl_torch_autoload"):
    print("lacks ACCL")
"""


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "run",
        help="run an unedited job on ACCL",
        description="Sets the environment and replaces itself with COMMAND. Use it on each host: "
        "before torchrun, but after mpirun or srun.",
        usage=f"%(prog)s [-h] [--via {{{','.join(WAYS)}}}] COMMAND [ARGUMENT ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--via",
        choices=WAYS,
        default="torch",
        help="torch (the default): ACCL takes the torch.distributed groups that ask for nccl, gloo "
        "or nothing; libnccl: ACCL is preloaded in NCCL's place; plugin: NCCL runs, on ACCL's "
        "network transports",
    )
    parser.add_argument(
        "command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the job, with its arguments"
    )
    parser.set_defaults(run=run, refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    command: list[str] = arguments.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        arguments.refuse("name a command, as in: accl run torchrun --nproc-per-node 8 train.py")
    environment = dict(os.environ)
    if accelerations():  # Torch applies them as it loads ACCL, whichever way the job communicates.
        _check_autoload(environment, "call accl.train")
    WAYS[arguments.via](environment)
    if arguments.via == "torch":
        redirect.prepare(environment, command[0])
        _check_python_has_accl(command[0])
    is_first_rank = _export_launch(environment)
    notice = f"this job did not use ACCL on this host: {WHY_UNUSED[arguments.via]}"
    if (program := Path(command[0]).name) in OUTER_LAUNCHERS:
        notice += f". Put `accl run` after {program} and its options, so that each rank runs it"
    # A job may want only the accelerations, which speak for themselves.
    is_wanted = is_first_rank and not accelerations() and setting("ACCL_LOG") != "none"
    watcher.watch(environment, notice if is_wanted else None)
    status = replace_process(command, environment)
    watcher.dismiss(environment)
    return status


def _export_launch(environment: Environment) -> bool:
    """Gives a rank of mpirun or srun torchrun's variables. Returns False on any rank but 0."""
    try:
        launch = launcher.detect(environment)
    except InvalidArgumentError:
        return True  # The job may read none of them. If it needs them, it will be told.
    if launch is None:
        return True
    if launch.name != "torchrun" and not launcher.is_in_lone_shell(launch):
        environment.update(launcher.torchrun_variables(launch, environment))
    return launch.rank == 0


def via_torch(environment: Environment) -> None:
    _check_autoload(environment, "call accl.enable()")
    environment[SWITCH] = "1"


def _check_autoload(environment: Environment, remedy: str) -> None:
    # Any other value turns it off, and the job would run without ACCL and without a word.
    if (autoload := environment.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")) != "1":
        raise UnsupportedError(
            f"with TORCH_DEVICE_BACKEND_AUTOLOAD={autoload}, torch does not load ACCL. Unset it, "
            f"or {remedy} in the script."
        )


def via_libnccl(environment: Environment) -> None:
    library = _library(DROP_IN)
    entry = str(library)
    if ":" in entry or (" " in entry and ";" in entry):
        raise UnsupportedError(
            f"the dynamic loader cannot be given the path {entry!r}, which it would split. "
            "Install ACCL in a folder with no colon or semicolon in its name."
        )
    if " " in entry:
        # LD_PRELOAD is split at spaces and has no escapes, but the search path may hold them.
        entry = library.name
        _set_list(
            environment,
            "LD_LIBRARY_PATH",
            [str(library.parent), *_search_path_without(environment, library.parent)],
        )
    # The user's libraries stay in front, as sanitizers and NCCL tracers must. Another NCCL cannot.
    theirs = [other for other in _preloaded(environment) if other != entry]
    rivals = [place for place, other in enumerate(theirs) if "libnccl.so" in Path(other).name]
    theirs.insert(min(rivals, default=len(theirs)), entry)
    _set_list(environment, "LD_PRELOAD", theirs)
    _leave_torch_to_nccl(environment)


def via_plugin(environment: Environment) -> None:
    library = _library(PLUGIN)
    if "," in str(library) or len(bytes(library)) > LONGEST_PLUGIN_PATH:
        raise UnsupportedError(
            f"NCCL cannot be given the path {str(library)!r}. Install ACCL where it has no comma, "
            f"and at most {LONGEST_PLUGIN_PATH} bytes."
        )
    # By path, because the plugin's folder also holds the drop-in, which must not be found.
    environment["NCCL_NET_PLUGIN"] = str(library)
    # Or NCCL would fall back to its own transports in silence if the plugin failed to start.
    environment["NCCL_NET"] = PLUGIN_NAME
    drop_in = {str(library.with_name(DROP_IN))}
    search_path = _search_path_without(environment, library.parent)
    if search_path != _search_path(environment):
        _set_list(environment, "LD_LIBRARY_PATH", search_path)
        drop_in.add(DROP_IN)
    preloaded = _preloaded(environment)
    if drop_in.intersection(preloaded):
        _set_list(environment, "LD_PRELOAD", [other for other in preloaded if other not in drop_in])
    _leave_torch_to_nccl(environment)


WAYS: dict[str, Callable[[Environment], None]] = {
    "torch": via_torch,
    "libnccl": via_libnccl,
    "plugin": via_plugin,
}


def replace_process(command: list[str], environment: Environment) -> int:
    """Returns only if the command cannot be run, with the status that a shell would give."""
    # Python ignores these, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    name = command[0]
    try:
        try:
            os.execvpe(name, command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC or not _is_text(script := shutil.which(name) or name):
                raise
            os.execve("/bin/sh", ["/bin/sh", script, *command[1:]], environment)  # It has no #!.
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        reason = _why_missing(name) if missing else error.strerror
        print(f"accl: error: cannot run {name!r}: {reason}", file=sys.stderr)
        return NOT_FOUND if missing else CANNOT_RUN


def _check_python_has_accl(name: str) -> None:
    """Another Python's torch would ignore the switch, and the job would run without ACCL."""
    python = _python_of(name)
    if python is None or python == sys.executable:
        return
    probe = [python, "-c", _ASK_FOR_ACCL]
    try:
        answer = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return  # Running the command will say why.
    if b"lacks ACCL" in answer.stdout:
        raise UnsupportedError(
            f"{name} runs in {python}, which has torch but not ACCL, so the job would not use "
            f"ACCL. Install ACCL there too; this one is in {sys.executable}."
        )


def _python_of(name: str) -> str | None:
    """The interpreter that the command is, or that its #! line names."""
    if not (file := shutil.which(name)):
        return None
    words = [file]
    if os.access(file, os.R_OK) and (line := _first_line(file)).startswith(b"#!"):
        words += os.fsdecode(line[2:]).split()
    pythons = (shutil.which(word) for word in words if _PYTHON.fullmatch(Path(word).name))
    return next((str(Path(python).absolute()) for python in pythons if python), None)


def _first_line(file: str) -> bytes:
    with Path(file).open("rb") as stream:
        return stream.readline(256)


def _is_text(file: str) -> bool:
    return b"\0" not in _first_line(file)


def _why_missing(name: str) -> str:
    if shutil.which(name):
        return "the interpreter that it names does not exist"
    if Path(name).is_file():
        return "command not found. For the file in this folder, put ./ or its interpreter before it"
    if re.match(r"\w+=", name):
        return "command not found. Set variables before `accl run`"
    return "command not found"


def _library(name: str) -> Path:
    library = lib_dir() / name
    if not library.is_file():
        raise UnsupportedError(f"{library} is missing. Install ACCL again.")
    return library


def _leave_torch_to_nccl(environment: Environment) -> None:
    """Undoes an outer `accl run`, and describes the host, which needs Python, ahead of time."""
    from accl.topo import core_setting

    environment.pop(SWITCH, None)
    if machine := core_setting():
        environment["ACCL_MACHINE"] = machine


def _preloaded(environment: Environment) -> list[str]:
    return re.findall(r"[^ :]+", environment.get("LD_PRELOAD", ""))


def _search_path(environment: Environment) -> list[str]:
    value = environment.get("LD_LIBRARY_PATH")
    return re.split("[:;]", value) if value else []


def _search_path_without(environment: Environment, unwanted: Path) -> list[str]:
    return [
        folder
        for folder in _search_path(environment)
        if os.path.realpath(folder) != os.path.realpath(unwanted)
    ]


def _set_list(environment: Environment, name: str, entries: list[str]) -> None:
    if entries:
        environment[name] = ":".join(entries)
    else:
        environment.pop(name, None)
