"""Makes `import horovod`, and of any module in it, give accl.horovod's."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from accl.errors import UnsupportedError
from accl.horovod._unsupported import HOROVODRUN


class _Redirect:
    """A finder and its loader."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "horovod" or not importlib.util.find_spec(_ours(name)):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The importer returns what it then finds there, so both names lead to one module.
        sys.modules[module.__name__] = importlib.import_module(_ours(module.__name__))


def prepare(environment: dict[str, str], program: str) -> None:
    """For `accl run`: makes any Python that `program` starts import ours."""
    if Path(program).name == "horovodrun":
        raise UnsupportedError(HOROVODRUN)
    folder = str(Path(__file__).with_name("_path"))
    if folder not in (path := environment.get("PYTHONPATH", "")).split(os.pathsep):
        environment["PYTHONPATH"] = folder + (path and os.pathsep + path)


def install() -> None:
    if not any(isinstance(finder, _Redirect) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Redirect())


def _ours(name: str) -> str:
    return "accl.horovod.elastic" if name.endswith(".elastic") else f"accl.{name}"
