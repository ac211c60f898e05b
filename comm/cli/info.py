"""`accl info`: the version, the build options and every setting."""

import argparse
import textwrap

from accl._core import SettingInfo, build_info, list_settings
from accl._paths import include_dir, lib_dir

_PAGE_HEAD = """\
# Settings

<!-- Generated from csrc/base/settings.cpp by: accl info --markdown > docs/reference/settings.md -->

This page lists the environment variables that ACCL reads when it makes a group. Most jobs need
none of them. `accl info` shows their current values:

<!-- run -->
```sh
ACCL_TIMEOUT=60 accl info
```

An invalid `ACCL_*` value is an error, and an unknown `ACCL_*` name gets a warning. A malformed
`NCCL_*` value gets a warning, and is read as NCCL would read it.

You can also put `NCCL_*` settings in NCCL's files, as `NAME=value` lines. The environment overrides
`NCCL_CONF_FILE` (by default `~/.nccl.conf`), which overrides `/etc/nccl.conf`.

| setting | values | default | meaning |
|---|---|---|---|
"""


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show the version, the build options and every setting"
    parser = subparsers.add_parser("info", help=summary, description=summary)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--libdir", action="store_true", help="print only the libraries' folder")
    only.add_argument("--includedir", action="store_true", help="print only the headers' folder")
    only.add_argument("--markdown", action="store_true", help="print the docs' page of settings")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.libdir:
        print(lib_dir())
    elif arguments.includedir:
        print(include_dir())
    elif arguments.markdown:
        print(settings_page(), end="")
    else:
        print(report())


def report() -> str:
    settings = list_settings()
    build = build_info()
    cuda = f"{build.cuda_toolkit}, for architectures {build.cuda_architectures}"
    facts = {
        "compiler": build.compiler,
        "CUDA": cuda if build.cuda_toolkit else "none: built without nvcc, for host memory only",
        "reductions": build.simd,
        "libraries": lib_dir(),
        "headers": include_dir(),
    }
    lines = [f"ACCL {build.version}", *(f"  {name:<12}{fact}" for name, fact in facts.items())]
    return "\n".join([*lines, "", *map(_describe, settings)])


def settings_page() -> str:
    return _PAGE_HEAD + "".join(map(_table_row, list_settings()))


def _describe(setting: SettingInfo) -> str:
    changed = f" (default: {setting.default or 'unset'})" * (setting.value != setting.default)
    details = textwrap.fill(f"{setting.help} Takes: {setting.values}.", 76)
    return f"{setting.name}={setting.value}{changed}\n{textwrap.indent(details, '    ')}"


def _table_row(setting: SettingInfo) -> str:
    default = f"`{setting.default}`" if setting.default else "unset"
    cells = (f"`{setting.name}`", setting.values, default, setting.help)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"
