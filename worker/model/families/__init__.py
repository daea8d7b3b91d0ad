"""One class for each architecture, found by its `model_type`. See docs/adding-a-model.md."""

import pkgutil
from functools import cache
from importlib import import_module

from warmfleet.worker.model.families.llama import Llama


@cache
def all_families() -> dict[str, type[Llama]]:
    modules = [
        import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    members = [member for module in modules for member in vars(module).values()]
    return {it.model_type: it for it in members if isinstance(it, type) and issubclass(it, Llama)}


def find_family(model_type: str) -> type[Llama]:
    if model_type not in all_families():
        raise ValueError(f"the model_type {model_type} is not supported")
    return all_families()[model_type]
