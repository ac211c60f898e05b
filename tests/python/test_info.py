import os
import subprocess
import sys
from pathlib import Path

import accl

ROOT = Path(__file__).parents[2]


def run_accl(*arguments, **settings):
    command = [sys.executable, "-m", "accl", *arguments]
    return subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True)


def test_the_version_needs_no_command():
    assert run_accl("--version").stdout == f"accl {(ROOT / 'VERSION').read_text()}"


def test_info_shows_the_version_and_every_setting():
    text = run_accl("info", ACCL_TIMEOUT="12").stdout
    assert text.startswith(f"ACCL {(ROOT / 'VERSION').read_text().strip()}\n")
    assert "ACCL_TIMEOUT=12 (default: unset)" in text
    assert all(f"\n{setting.name}=" in text for setting in accl.list_settings())


def test_the_folders_hold_the_library_and_the_headers():
    assert Path(run_accl("info", "--libdir").stdout.strip(), "libaccl.so").is_file()
    assert Path(run_accl("info", "--includedir").stdout.strip(), "accl/communicator.h").is_file()


def test_a_bad_setting_is_one_line_that_lists_the_good_values():
    result = run_accl("info", ACCL_SIMD="sse")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "ACCL_SIMD=sse" in line
    assert "avx2" in line


def test_an_unknown_setting_gets_a_warning():
    result = run_accl("info", ACCL_TIMEOUTS="1")
    assert result.returncode == 0
    assert "ACCL_TIMEOUTS" in result.stderr


def test_the_settings_page_is_current():
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert page == run_accl("info", "--markdown").stdout, (
        "accl info --markdown > docs/reference/settings.md"
    )
