"""Fail if a layer imports what it may not, or if two classes share a name.

docs/architecture.md gives the reasons for the layers.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

_CLUSTER = ("warmfleet.cluster", "ray", "redis")
_NOT_ON_A_BARE_MACHINE = (*_CLUSTER, "warmfleet.router", "fastapi", "pydantic", "msgspec")
LAYERS = ("kernels", "worker", "router", "cluster")
FORBIDDEN = {
    "kernels": (*_NOT_ON_A_BARE_MACHINE, "warmfleet.worker"),
    "worker": _NOT_ON_A_BARE_MACHINE,
    "router": (*_CLUSTER, "warmfleet.worker", "warmfleet.kernels", "torch"),
}
ALWAYS_ALLOWED = ("warmfleet.worker.protocol", "warmfleet.worker.tokenizer")


def _imports(path: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def _within(name: str, packages: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def breaches(root: Path) -> Iterator[str]:
    if (root / "kernels/__init__.py").exists():
        yield "kernels/__init__.py would hide the `kernels` package that transformers imports"
    for layer, forbidden in FORBIDDEN.items():
        for path in sorted((root / layer).rglob("*.py")):
            for line, name in _imports(path):
                allowed = layer != "kernels" and _within(name, ALWAYS_ALLOWED)
                if name.startswith(".") or (_within(name, forbidden) and not allowed):
                    yield f"{path.relative_to(root)}:{line}: {layer}/ may not import {name}"


def homonyms(root: Path) -> Iterator[str]:
    homes: dict[str, Path] = {}
    for path in sorted(path for layer in LAYERS for path in (root / layer).rglob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and homes.setdefault(node.name, path) != path:
                other = homes[node.name].relative_to(root)
                yield f"{path.relative_to(root)}:{node.lineno}: {other} has a {node.name} already"


if __name__ == "__main__":
    root = Path(__file__).parents[1]
    sys.exit("\n".join([*breaches(root), *homonyms(root)]) or None)
