"""Copies to and from a GPU that do not make Python wait for the work that is queued there."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor


def send(values: Sequence[int] | np.ndarray | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def fetch(*tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    """Queues their copies to the CPU. The result waits for those, but not for work that is queued after them."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait() -> Sequence[Tensor]:
        if done:
            done.synchronize()
        return copies

    return wait
