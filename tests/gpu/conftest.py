from functools import cache
from importlib.util import find_spec
from string import ascii_letters

import pytest

if find_spec("triton") is None:  # It has wheels only for Linux.
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """Find the folder of one of the tiny models of `test_families`, with a tokenizer."""
    from tests.stateful import STATEFUL
    from tests.tiny import save_character_tokenizer, save_tiny_model
    from tests.worker.test_families import MODELS

    @cache
    def find(name):
        folder, (architecture, config) = tmp_path_factory.mktemp(name), (MODELS | STATEFUL)[name]
        save_tiny_model(folder, architecture, **config)
        save_character_tokenizer(folder, ascii_letters)
        return folder

    return find
