"""What every command shares: its errors, its output's encoding, and how it writes a file."""

import io
import os
import stat
import sys

import pytest

from accl import MismatchError, SystemCallError, _files, _ranks, cli
from watching import command

TOO_LONG = "x" * 300


@pytest.mark.parametrize(
    "words",
    [
        f"verdict {TOO_LONG}",
        f"trace . -o {TOO_LONG}",
        f"tune --np 2 -o {TOO_LONG}",
        f"bench all_reduce -J {TOO_LONG}",
        f"bench report --redraw -o {TOO_LONG}",
    ],
    ids=lambda words: words[:12],
)
def test_a_path_that_the_system_refuses_gets_one_line(capsys, words):
    status, _, err = command(capsys, *words.split())
    assert (status, err.count("\n")) == (1, 1) and "File name too long" in err


def test_running_out_of_memory_gets_one_line(capsys):
    assert cli.exit_status(lambda: len(bytearray(1 << 60))) == 1
    assert capsys.readouterr().err == "accl: error: out of memory.\n"


def test_a_name_that_the_terminal_cannot_show_is_replaced(tmp_path, monkeypatch):
    machine = tmp_path / "machine.json"
    machine.write_text('{"version": 1, "gpus": [{"index": 0, "name": "\\u4e00 GPU"}]}')
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["topo", str(machine)]) == 0
    assert b"? GPU" in sys.stdout.buffer.getvalue()


def test_writing_keeps_a_link_a_mode_and_a_pipe(tmp_path):
    file, link, pipe = (tmp_path / name for name in ("f" * 250, "link", "pipe"))
    file.touch(0o600)
    link.symlink_to(file)
    _files.write(link, b"new")
    assert link.is_symlink() and file.read_bytes() == b"new"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        _files.write(pipe, b"piped")
        assert reader.read() == b"piped" and pipe.is_fifo()


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    (file := tmp_path / "file").write_text("old")
    with pytest.raises(SystemCallError, match="file: Disk full"), _files.replacing(file) as draft:
        draft.write(b"half")
        raise OSError(28, "Disk full")
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]


def test_the_minority_is_blamed_for_a_difference():
    _ranks.check_alike(["did a"] * 3)
    with pytest.raises(MismatchError, match="rank 0 did b, but ranks 1-2, 4 did a") as caught:
        _ranks.check_alike(f"did {letter}" for letter in "baaca")
    assert caught.value.ranks == (0, 3)
