"""Keeps the module paths and names of earlier releases importing.

`table.RENAMED` lists them. Importing this package, which every layer does, adds a finder to
Python's import system that serves that table. Nothing else in warmfleet uses an old name.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from warmfleet.compat.table import RENAMED

_TABLE = {f"warmfleet.{old}": f"warmfleet.{new}" for old, new in RENAMED.items()}
_WITH_OLD_NAMES = {old.partition(":")[0] for old in _TABLE if ":" in old}


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _TABLE:
            return ModuleSpec(name, _AliasLoader())
        spec = PathFinder.find_spec(name, path) if name in _WITH_OLD_NAMES else None
        if spec and spec.origin:
            spec.loader = _OldNamesLoader(name, spec.origin)
        return spec


class _AliasLoader(Loader):
    """Makes an old path give the very same module as the new one."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_TABLE[module.__name__])


class _OldNamesLoader(SourceFileLoader):
    """Loads a module as usual, and then adds the names that it and its classes once had."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)
        for old, new in _TABLE.items():
            home, _, name = old.partition(":")
            owner, _, member = name.partition(".")
            if home == module.__name__ and member:
                setattr(getattr(module, owner), member, _member(new))


def _member(new: str) -> Any:
    """What stands in for a class's old member: another of its members, or a plain function."""
    _, _, member = new.partition(":")[2].partition(".")
    return property(attrgetter(member)) if member else resolve_name(new)


def _add_old_names(module: ModuleType) -> None:
    """Each is looked up when it is used, so that no module is imported for its sake."""

    def find(name: str) -> Any:
        new = _TABLE.get(f"{module.__name__}:{name}")
        if new is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return resolve_name(new if ":" in new else f"{new}:{name}")

    vars(module)["__getattr__"] = find


sys.meta_path.insert(0, _Finder())
for _name in _WITH_OLD_NAMES & sys.modules.keys():  # Those whose import brought us here
    _add_old_names(sys.modules[_name])
