"""CUDA graphs. A step of decoding is thousands of tiny kernels, which take longer to launch than to run."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor


class HasTensors(Protocol):
    def tensors(self) -> list[Tensor]: ...


Capture = Callable[[Callable[[], Any]], Callable[[], Any]]
"""From a function to one that replays its kernels on the same memory."""

LINEAR_FROM = 64


def bucket(count: int) -> int:
    """Batches are padded to few sizes, so that few graphs are needed."""
    return max(4, 1 << (count - 1).bit_length()) if count <= LINEAR_FROM else -(-count // LINEAR_FROM) * LINEAR_FROM


class Graphs[Input: HasTensors, Output]:
    """`function`, recorded once for each shape of input. An output is valid until the next call."""

    def __init__(self, function: Callable[[Input], Output], capture: Capture) -> None:
        self.function, self.capture = function, capture
        self._graphs: dict[Hashable, tuple[Input, Callable[[], Output]]] = {}

    def __call__(self, given: Input) -> Output:
        shapes = tuple(tensor.shape for tensor in given.tensors())
        if shapes not in self._graphs:
            self._graphs[shapes] = given, self.capture(lambda: self.function(given))
        recorded, replay = self._graphs[shapes]
        if recorded is not given:
            torch._foreach_copy_(recorded.tensors(), given.tensors())
        return replay()

    def clear(self) -> None:
        """For when memory that the function uses has moved."""
        self._graphs.clear()


def cuda_capture() -> Capture:
    """Its graphs share their working memory, since only one runs at a time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    latest = deque[torch.cuda.CUDAGraph](maxlen=1)  # A pool cannot be used again once its last graph has gone.

    def capture(run: Callable[[], Any]) -> Callable[[], Any]:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # Libraries set themselves up on a first call, which must not be recorded.
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, stream, capture_error_mode="thread_local"):
            output = run()
        latest.append(graph)

        def replay() -> Any:
            graph.replay()
            return output

        return replay

    return capture
