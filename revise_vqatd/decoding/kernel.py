"""Attention on a GPU, as one Triton kernel that reads keys and values where they lie in the cache.

torch's fused attention needs them side by side, and gathering them costs more than all the rest of a step.
Triton comes with torch's CUDA builds, so only a GPU imports this module.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

TILE_BYTES = 128
"""Along each side of the scores that a program holds at once."""


def attend(
    queries: Tensor,
    layer: Tensor,
    plan: tuple[Tensor, Tensor, Tensor],
    scale: float,
    output: Tensor,
    watch: slice,
    weights: Tensor,
) -> None:
    """Fills one group's rows of `output` [token, head, width], and of `weights` [token, head, key in `watch`].

    `plan` is the group's spans, slots and mask. All but `queries` and the mask are contiguous.
    """
    (spans, slots, mask), (_, heads, width), key_heads = plan, queries.shape, layer.shape[2]
    asked, watched = heads // key_heads * mask.shape[2], watch.stop - watch.start
    tile = TILE_BYTES // layer.element_size()
    at_once = 16 if asked <= 16 else tile
    _attend[len(spans), key_heads, triton.cdiv(asked, at_once)](
        *(queries, layer, spans, slots, mask, output, weights, scale, watch.start),
        *(*queries.stride(), slots.shape[1], *mask.expand(-1, heads, -1, -1).stride()),
        *(heads, key_heads, width, watched),
        *(at_once, tile, max(16, triton.next_power_of_2(width))),
    )


@triton.jit
def _attend(
    queries, layer, spans, slots, mask, output, weights, scale, first_watched,
    by_token, by_head, by_column, padded_keys, mask_family, mask_head, mask_query, mask_key,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, WATCHED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes `QUERIES` of the pairs of token and head that one family has for one key head."""
    family, key_head, group = tl.program_id(0).to(tl.int64), tl.program_id(1), HEADS // KEY_HEADS
    start, length, keys = tl.load(spans + 3 * family), tl.load(spans + 3 * family + 1), tl.load(spans + 3 * family + 2)
    if tl.program_id(2) * QUERIES >= length * group:
        return
    pair, column = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, COLUMNS)[None, :]
    query, head = tl.minimum(pair // group, length - 1), key_head * group + pair % group
    real, inside = pair < length * group, column < WIDTH
    asked = tl.load(queries + (start + query) * by_token + head * by_head + column * by_column, inside, 0.0)
    slots += family * padded_keys
    layer += key_head * WIDTH + column
    mask += family * mask_family + head * mask_head + query * mask_query

    # Softmax in one pass: `total` and `mixed` are sums that are kept relative to the largest score so far.
    peak, total = tl.full((QUERIES, 1), -1e30, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    mixed = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for first in range(0, keys, KEYS):
        key = first + tl.arange(0, KEYS)
        stored = layer + tl.load(slots + key, key < keys, 0)[:, None] * (2 * KEY_HEADS * WIDTH)
        scores = _scores(asked, stored, inside, key, keys, mask, mask_key, scale)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shares, fading = tl.exp(scores - higher), tl.exp(peak - higher)
        values = tl.load(stored + KEY_HEADS * WIDTH, inside & (key < keys)[:, None], 0.0)
        mixed = mixed * fading + tl.dot(shares.to(values.dtype), values, input_precision="ieee")
        peak, total = higher, total * fading + tl.sum(shares, 1, keep_dims=True)
    row = (start + query) * HEADS + head
    tl.store(output + row * WIDTH + column, mixed / total, real & inside)

    for first in tl.static_range(0, WATCHED, KEYS):
        place = first + tl.arange(0, KEYS)
        key = first_watched + place
        stored = layer + tl.load(slots + key, key < keys, 0)[:, None] * (2 * KEY_HEADS * WIDTH)
        shares = tl.exp(_scores(asked, stored, inside, key, keys, mask, mask_key, scale) - peak) / total
        tl.store(weights + row * WATCHED + place[None, :], shares, real & (place < WATCHED)[None, :])


@triton.jit
def _scores(asked, stored, inside, key, keys, mask, mask_key, scale):
    products = tl.dot(asked, tl.trans(tl.load(stored, inside & (key < keys)[:, None], 0.0)), input_precision="ieee")
    return products * scale + tl.load(mask + key[None, :] * mask_key, (key < keys)[None, :], -float("inf"))
