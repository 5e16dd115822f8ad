"""Keys and values, stored once per token and shared by every question, pass and beam that follows from it."""

from array import array
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Slots = array
"""Of int64. A batch joins thousands of these for each token that it writes, which numpy would do ten times slower."""
NO_SLOTS = array("q")


class KeyValueCache:
    """A pool of token slots that grows as needed. Slot 0 is for padding."""

    def __init__(self, layers: int, heads: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.layers = [torch.zeros(1, 2, heads, width, dtype=dtype, device=device) for _ in range(layers)]
        """Each is [slot, key or value, head, width]."""
        self.on_move: Callable[[], None] = lambda: None
        """Called when growing has moved the layers."""
        self._capacity = 1
        self._free = array("q")

    @property
    def used(self) -> int:
        return self._capacity - 1 - len(self._free)

    def reserve(self, tokens: int, most: int, memory: int) -> int:
        """Grows at once for as many questions of `tokens` as fit in `memory` bytes, and returns how many."""
        questions = max(1, min(most, memory // (tokens * len(self.layers) * self.layers[0][0].nbytes)))
        self._grow(self._capacity + questions * tokens)
        return questions

    def take(self, count: int) -> Slots:
        if count > len(self._free):
            self._grow(self._capacity + max(count, self._capacity // 2, 2048))
        end = len(self._free)  # Any thread that drops a context adds to the list meanwhile.
        taken = self._free[end - count : end]
        del self._free[end - count : end]
        return taken

    def release(self, slots: Slots) -> None:
        self._free.extend(slots)

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores keys and values of shape [token, head, width]."""
        self.layers[layer].index_copy_(0, slots, torch.stack([keys, values], dim=1))

    def _grow(self, capacity: int) -> None:
        self.on_move()
        try:
            self._resize_layers(capacity)
        except torch.OutOfMemoryError:
            self._resize_layers(self._capacity)  # Layers that had grown would hold memory that no slot can use.
            raise
        self._free[:0] = array("q", range(capacity - 1, self._capacity - 1, -1))
        self._capacity = capacity

    def _resize_layers(self, capacity: int) -> None:
        for index in range(len(self.layers)):
            if len(self.layers[index]) != capacity:
                resized = self.layers[index].new_empty(capacity, *self.layers[index].shape[1:])
                resized[: self._capacity] = self.layers[index][: self._capacity]
                self.layers[index] = resized


class Context:
    """Tokens that the model has read. It never changes, and its slots are freed when nothing refers to it."""

    __slots__ = ("_cache", "attention", "memory", "own", "parent", "slots", "steering")

    def __init__(
        self, cache: KeyValueCache, length: int, parent: Context | None = None, steering: Tensor | None = None
    ) -> None:
        self._cache, self.parent = cache, parent
        self.own = NO_SLOTS  # For `__del__`, in case the cache cannot grow.
        self.own = cache.take(length)
        self.slots: Slots = parent.slots + self.own if parent else self.own
        self.memory: Context | None = parent.memory if parent else None
        """What an encoder-decoder model cross-attends to."""
        self.steering: Tensor | None = parent.steering if parent and steering is None else steering
        """What shifts the layers as they read this context's tokens, and those that follow."""
        self.attention: npt.NDArray[np.float32] | None = None
        """[own token, watched token], where the decoder watches a picture."""

    def since(self, ancestor: Context) -> Iterator[Context]:
        """This context and its parents, back to but without `ancestor`."""
        context: Context | None = self
        while context is not None and context is not ancestor:
            yield context
            context = context.parent

    def __del__(self) -> None:
        self._cache.release(self.own)
