from array import array

import pytest

from warmfleet.router.routing.hashing import hash_prompt
from warmfleet.worker.protocol import hash_blocks, root_hash


@pytest.mark.parametrize("block_size", [16, 64])
def test_remembered_hashes_equal_the_workers(block_size):
    for length in (0, 15, 1023, 1024, 1025, 3000, 2048):
        for root in (root_hash("a"), root_hash("b")):
            tokens = array("I", range(length))
            assert hash_prompt(root, tokens, block_size) == hash_blocks(root, tokens, block_size)


def test_fields_of_a_root_do_not_run_together():
    assert len({root_hash("ab", ""), root_hash("a", "b"), root_hash("", "ab")}) == 3
