"""Attention for a packed batch, in which the new tokens of many questions lie end to end.

The continuations of one question (its beams, or its choices) form a family, which reads the keys that its members
share only once. A family is padded to a shape that depends on itself alone, and families of one shape run together.
So the arithmetic done for a question is the same, bit for bit, whatever else is in the batch.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from revise_vqatd.decoding import lanes
from revise_vqatd.decoding.cache import Context, Slots
from revise_vqatd.decoding.transfers import send

UNPADDED = 5
"""Up to so many queries keep their number."""
CPU_GATHER_BYTES = 4 << 20
"""Keys and values are gathered in pieces that stay in a CPU's cache."""


class Family(NamedTuple):
    """What the new tokens of one question may attend to."""

    slots: Slots | range
    hidden: npt.NDArray[np.bool_]
    """[query, key]"""
    distance: npt.NDArray[np.int64]
    """[query, key]: the key's position less the query's."""

    @classmethod
    def causal(cls, contexts: Sequence[Context], lengths: Sequence[int]) -> Family:
        """The last `lengths[i]` tokens of `contexts[i]` are new, and each sees its own past."""
        paths = [context.slots for context in contexts]
        shared = _common_length(min(paths), max(paths)) if len(paths) > 1 else 0
        slots = sum((path[shared:] for path in paths[1:]), paths[0])
        pattern = _step_pattern if sum(lengths) == len(lengths) else _pattern
        return cls(slots, *pattern(shared, tuple(map(len, paths)), tuple(lengths)))

    @classmethod
    def cross(cls, slots: Slots | range, queries: int) -> Family:
        return cls(slots, *_open_pattern(queries, len(slots)))

    @classmethod
    def whole(cls, slots: range, *, causal: bool) -> Family:
        """A sequence that is read at once, as in an encoder or in training."""
        distance = np.arange(len(slots)) - np.arange(len(slots))[:, None]
        return cls(slots, (distance > 0) & causal, distance)


def _common_length(one: Slots, other: Slots) -> int:
    """Paths that have parted never meet again, so the place can be bisected."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda place: one[place] != other[place])


def _pattern(shared: int, ends: tuple[int, ...], lengths: tuple[int, ...]) -> tuple[npt.NDArray, npt.NDArray]:
    """`hidden` and `distance`, for keys that are those which all members share, and then each member's own."""
    keys = np.concatenate([np.arange(shared), *(np.arange(shared, end) for end in ends)])
    queries = np.concatenate([np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)])
    members = np.arange(len(ends))
    owners = np.concatenate([np.full(shared, -1), members.repeat(np.subtract(ends, shared))])
    distance = keys - queries[:, None]
    return (distance > 0) | ((owners >= 0) & (owners != members.repeat(lengths)[:, None])), distance


_step_pattern = lru_cache(maxsize=2048)(_pattern)


@lru_cache(maxsize=2048)
def _open_pattern(*shape: int) -> tuple[npt.NDArray, npt.NDArray]:
    return np.broadcast_to(False, shape), np.broadcast_to(0, shape)


@dataclass(frozen=True)
class _Group:
    rows: Tensor
    """[family, query]: where each query lies in the packed batch. For the kernel, [family, 3]: the first of those
    places, the number of queries, and the number of keys."""
    slots: Tensor
    """[family, key]"""
    mask: Tensor
    """[family, 1 or key head, query head of that key head × query, key], added to the scores.
    The kernel's has each query once."""


def uses_kernel(layer: Tensor) -> bool:
    """It has no gradient, and Triton needs Ampere or later. Without it, keys are gathered for torch's attention."""
    return layer.is_cuda and not torch.is_grad_enabled() and torch.cuda.get_device_capability(layer.device) >= (8, 0)


class PackedAttention:
    """The plan for one batch, used by every layer. `bias` maps distances to [..., head] scores, as T5 needs.

    For a CUDA graph, `static` pads the batch to that many families of that many queries, which run as one group.
    """

    def __init__(
        self,
        families: Sequence[Family],
        layer: Tensor,
        heads: int,
        bias: Callable[[Tensor], Tensor] | None = None,
        static: tuple[int, int] | None = None,
    ) -> None:
        small = layer.is_cpu and not static
        self._by_kernel = uses_kernel(layer)
        query_step, key_step = (8, 32) if small else (128 if self._by_kernel else 32, 256 if static else 128)
        by_shape = defaultdict(list)
        starts = list(accumulate((len(family.hidden) for family in families), initial=0))
        longest = max(len(family.slots) for family in families)
        for family, start in zip(families, starts, strict=False):
            queries, keys = family.hidden.shape
            padded = (queries if queries <= UNPADDED else _round_up(queries, query_step), _round_up(keys, key_step))
            by_shape[(static[1], _round_up(longest, key_step)) if static else padded].append((family, start))

        self._groups: list[_Group] = []
        restore, done = np.zeros(static[0] * static[1] if static else starts[-1], dtype=np.int64), 0
        for (queries, keys), alike in by_shape.items():
            size = max(1, CPU_GATHER_BYTES // (keys * layer[0].nbytes)) if small else len(alike)
            for members in (alike[i : i + size] for i in range(0, len(alike), size)):
                spans, slots, mask = _pad(members, (static[0] if static else len(members), queries, keys), layer, bias)
                real = np.arange(queries) < spans[:, 1:2]
                rows = np.where(real, spans[:, :1] + np.arange(queries), 0)
                restore[rows[real]], done = done + np.flatnonzero(real), done + rows.size
                rows, sharing = (spans, 1) if self._by_kernel else (rows, heads // layer.shape[2])
                self._groups.append(_Group(send(rows, layer.device), slots, mask.repeat(1, 1, sharing, 1)))
        self._restore = send(restore, layer.device)

    def tensors(self) -> list[Tensor]:
        return [self._restore, *(tensor for group in self._groups for tensor in (group.rows, group.slots, group.mask))]

    def __call__(
        self, queries: Tensor, layer: Tensor, scale: float, watch: slice | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Attends from `queries` [token, head, width] to one layer of the cache.

        Returns the output in that shape and, for the keys in `watch`, the weights [token, key] summed over heads.
        """
        return (self._in_place if self._by_kernel else self._gathered)(queries, layer, scale, watch)

    def _in_place(
        self, queries: Tensor, layer: Tensor, scale: float, watch: slice | None
    ) -> tuple[Tensor, Tensor | None]:
        from revise_vqatd.decoding import kernel

        output, keys = queries.new_zeros(queries.shape), watch or slice(0, 0)
        weights = queries.new_zeros(*queries.shape[:2], keys.stop - keys.start, dtype=torch.float32)
        for group in self._groups:
            kernel.attend(queries, layer, (group.rows, group.slots, group.mask), scale, output, keys, weights)
        return output, weights.sum(1) if watch else None

    def _gathered(
        self, queries: Tensor, layer: Tensor, scale: float, watch: slice | None
    ) -> tuple[Tensor, Tensor | None]:
        """Fused attention gives no weights, so they are its output for values that are one-hot."""
        _, heads, width = queries.shape
        key_heads = layer.shape[2]
        outputs, weights = [], []
        for group in self._groups:
            families, length = group.rows.shape
            stored = layer.index_select(0, group.slots.flatten()).unflatten(0, group.slots.shape)
            keys, values = stored.permute(2, 0, 3, 1, 4)
            asked = queries.index_select(0, group.rows.flatten()).unflatten(0, group.rows.shape)
            asked = asked.transpose(1, 2).reshape(families, key_heads, -1, width)
            if asked.requires_grad and asked.is_cpu:  # The fused kernel is slow to differentiate there.
                output = torch.add(group.mask, asked @ keys.mT, alpha=scale).softmax(-1) @ values
            else:
                output = _fused(asked, keys, values, group.mask, scale, length)
            outputs.append(output.reshape(families, heads, length, width).transpose(1, 2).flatten(0, 1))
            if watch:
                marks = torch.eye(max(keys.shape[2], watch.stop), dtype=keys.dtype, device=keys.device)
                marks = marks[: keys.shape[2], watch].contiguous().expand(families, key_heads, -1, -1)
                weight = _fused(asked, keys, marks, group.mask, scale, length)
                weights.append(weight.reshape(families, heads, length, -1).float().sum(1).flatten(0, 1))
        output = torch.cat(outputs).index_select(0, self._restore)
        return output, torch.cat(weights).index_select(0, self._restore) if watch else None


def _pad(
    members: list[tuple[Family, int]],
    shape: tuple[int, int, int],
    like: Tensor,
    bias: Callable[[Tensor], Tensor] | None,
) -> tuple[npt.NDArray[np.int64], Tensor, Tensor]:
    """The spans, slots and mask of families that begin at these places, in one `shape`: [family, query, key]."""
    spans, slots = np.zeros((shape[0], 3), dtype=np.int64), np.zeros(shape[::2], dtype=np.int64)
    spans[: len(members)] = [(start, *family.hidden.shape) for family, start in members]
    hidden, distance = np.ones(shape, dtype=bool), np.zeros(shape if bias else 0, dtype=np.int32)
    hidden[:, :, 0] = False  # A padding query needs one key, or its softmax is NaN.
    for index, (family, _) in enumerate(members):
        queries, keys = family.hidden.shape
        slots[index, :keys], hidden[index, :queries, :keys] = family.slots, family.hidden
        if bias:
            distance[index, :queries, :keys] = family.distance
    mask = like.new_zeros(shape).masked_fill_(send(hidden, like.device), -torch.inf)[:, None]
    if bias:
        mask = mask + bias(send(distance, like.device).long()).permute(0, 3, 1, 2)
    return spans, send(slots, like.device), mask


def _fused(asked: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, length: int) -> Tensor:
    """With few queries, the last bit on a CPU depends on which thread takes a head, and so on the batch."""
    with lanes.threads(1 if asked.is_cpu and length <= UNPADDED else torch.get_num_threads()):
        return scaled_dot_product_attention(asked, keys, values, mask, scale=scale)


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
