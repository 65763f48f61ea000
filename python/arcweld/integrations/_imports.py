"""Patches a host's module when it is imported, so that the order of imports and calls doesn't matter.

Importing it ourselves would cost seconds, and may need packages that the user lacks.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[ModuleType], None]] = {}


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Calls `patch` now if the module has been imported. Otherwise it waits, in place of an earlier one."""
    if (module := sys.modules.get(name)) is not None:
        patch(module)
        return
    _waiting[name] = patch
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if patch := _waiting.pop(module.__name__, None):
                patch(module)

        spec.loader.exec_module = execute_and_patch
        found: ModuleSpec = spec
        return found
