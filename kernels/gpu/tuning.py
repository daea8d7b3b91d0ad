"""Tile shapes, and the thresholds by which attention is divided among a GPU's processors."""

from typing import NamedTuple

from warmfleet.kernels.interface import Heads


class Tile(NamedTuple):
    """The shape of one attention program. `tile_for` fits it to heads of over 128 elements."""

    rows: int  # A row is one query head of one token.
    keys: int  # Read in each turn of the loop.
    num_warps: int
    num_stages: int
    num_resident: int  # About how many such programs one multiprocessor runs at once.
    max_waves: int  # Contexts are split until the programs fill the GPU at most this often.
    min_part_keys: int  # A shorter part would spend its time starting and merging.

    def tokens(self, heads: Heads) -> int:
        """How many tokens fit, each with all the query heads of one KV head."""
        return max(1, self.rows * heads.num_kv_heads // heads.num_heads)


class Tuning(NamedTuple):
    num_processors: int
    narrow: Tile  # For one token, where memory is the limit.
    wide: Tile  # For many tokens that read the same keys, where arithmetic is.
    max_parts: int = 64  # Of one stretch of keys, because a program merges them in sequence.
    wave_keys: int = 1024  # Parts shorter than this are not made for a further wave.
    min_sharers: int = 4
    min_shared_keys: int = 128
    # Sharing costs a launch, which takes about as long as reading this much from the L2 cache.
    min_saved_bytes: float = 32e6
    has_large_shared_memory: bool = False  # Over 200 KiB for one program, not about 100


NARROW = Tile(16, 64, num_warps=4, num_stages=3, num_resident=3, max_waves=3, min_part_keys=64)
WIDE = Tile(128, 64, num_warps=8, num_stages=3, num_resident=1, max_waves=4, min_part_keys=256)
WIDE_HOPPER = WIDE._replace(keys=128)
# Exact float32 products do not use the tensor cores, and hold far more in registers.
FLOAT32 = NARROW._replace(keys=32, num_warps=8, num_stages=2)


def tile_for(tile: Tile, dims: int, itemsize: int, tuning: Tuning) -> Tile:
    """Fit a tile to heads that are padded to `dims`. Its sums must fit in registers."""
    if itemsize == 4:
        return FLOAT32 if dims <= 128 else FLOAT32._replace(keys=16, num_stages=2 * 256 // dims)
    if dims <= 128:
        return tile
    if tile.rows <= NARROW.rows:
        return tile._replace(keys=tile.keys * 128 // dims)
    if not tuning.has_large_shared_memory:
        return tile._replace(rows=64 * 256 // dims, keys=32 * 256 // dims, num_stages=2)
    return tile._replace(rows=128 * 256 // dims, keys=32 * 256 // dims)


class ProductTile(NamedTuple):
    """The shape of one program of a product by experts or by quantised weights."""

    rows: int  # Tokens. One row takes the kernel that has no use for tensor cores.
    lines: int  # Of the matrix. In a gated one, two make an output.
    depth: int  # Inputs read in each turn of the loop
    num_warps: int
    num_stages: int
    parts: int = 1  # How many programs divide the inputs between them


# The first is for steps in which an average expert's tokens fit it, where memory is the limit.
FEW_TOKENS = ProductTile(16, 64, 128, num_warps=4, num_stages=4)
MANY_TOKENS = ProductTile(64, 128, 64, num_warps=4, num_stages=3)
FLOAT32_TOKENS = ProductTile(16, 32, 32, num_warps=4, num_stages=2)


# For quantised weights, by the tokens of an average expert. A dense matrix is a lone expert.
DECODING_TILES = (
    ProductTile(16, 64, 128, num_warps=4, num_stages=4),
    ProductTile(64, 64, 128, num_warps=4, num_stages=3),
    ProductTile(128, 128, 64, num_warps=8, num_stages=3),
)
MIN_PROGRAMS = 512  # If a matrix has fewer panels, several programs divide each one's inputs.
MAX_PARTS = 8


def product_tile(
    num_pairs: int, num_experts: int, lines: int, inputs: int, run: int, itemsize: int
) -> ProductTile:
    """`run` is how many quantised weights a thread loads at once, and 0 for other weights."""
    if run and num_pairs <= num_experts:
        threads = min(128, 64, 32, key=lambda count: -inputs % (count * run))
        return ProductTile(1, 8, threads * run, num_warps=threads // 32, num_stages=1)
    if itemsize == 4:
        return FLOAT32_TOKENS
    tiles = DECODING_TILES if run else (FEW_TOKENS, MANY_TOKENS)
    tile = next((it for it in tiles if num_pairs <= it.rows * num_experts), tiles[-1])
    if not run or num_experts > 1 or tile is tiles[-1]:
        return tile
    parts = min(MIN_PROGRAMS * tile.lines // lines, inputs // (2 * tile.depth), MAX_PARTS)
    return tile._replace(parts=max(parts, 1))


def tuning_for(capability: tuple[int, int], num_processors: int) -> Tuning:
    wide, is_large = WIDE_HOPPER if capability[0] == 9 else WIDE, capability[0] in (9, 10)
    return Tuning(num_processors, NARROW, wide, has_large_shared_memory=is_large)
