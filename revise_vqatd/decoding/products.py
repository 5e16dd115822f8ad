"""Products of bytes with int8 weights, on whichever of oneDNN's kernels suits the CPU. Both give the same bits."""

import os
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

ZERO = 128
"""The byte that stands for an input of 0."""
IN_FLOATS = (1.0, 0, torch.float32, "none", (), "")
"""oneDNN's options for the output: no scale, no offset, and no activation."""
POINTWISE = ((1, 1), (0, 0), (1, 1), 1)
"""A convolution's stride, padding, dilation and groups."""

Product = Callable[[Tensor], Tensor]
"""From bytes [row, input] to floats [row, output]."""

# oneDNN compiles and keeps a kernel for each batch size. With its default of 1,024, a server grows by 600 MB.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")


@cache
def has_vnni() -> bool:
    """Whether the largest products add up exactly. The CPU's flags cannot say, since oneDNN can be told to use less."""
    product = as_matrix(torch.full((1, 2), 127, dtype=torch.int8), torch.ones(1))
    return product(torch.full((1, 2), ZERO + 127, dtype=torch.uint8)).item() == 2 * 127 * 127


def peaks(weights: Tensor) -> Tensor:
    """For each output of `weights` [output, input], the size that becomes 127.

    Without VNNI, the products of two neighbours are added in 16 bits, so the sum of their weights must fit too.
    """
    sizes = [weights] if has_vnni() else [weights, weights[:, :-1:2] + weights[:, 1::2]]
    return torch.cat(sizes, 1).abs_().amax(1)


def pack(weights: Tensor, scales: Tensor) -> Product:
    """`weights` are [output, input], with one of `scales` for each output."""
    return (as_matrix if has_vnni() else as_convolution)(weights, scales)


def as_matrix(weights: Tensor, scales: Tensor) -> Product:
    packed = torch.ops.onednn.qlinear_prepack(weights, None), scales, torch.zeros(len(scales), dtype=torch.int64)
    return lambda rows: torch.ops.onednn.qlinear_pointwise.default(rows, 1.0, ZERO, *packed, None, *IN_FLOATS)


def as_convolution(weights: Tensor, scales: Tensor) -> Product:
    """The rows are a line of pixels. Without VNNI, a matrix is packed anew for each product, and a filter only once."""
    filters = torch.ops.onednn.qconv_prepack(weights[..., None, None], scales, 1.0, ZERO, *POINTWISE, None)
    packed = filters, scales, torch.zeros(len(scales), dtype=torch.int64)

    def product(rows: Tensor) -> Tensor:
        line = rows[None, None].permute(0, 3, 1, 2)
        outputs = torch.ops.onednn.qconv_pointwise.default(line, 1.0, ZERO, *packed, None, *POINTWISE, *IN_FLOATS)
        return outputs[0, :, 0].T

    return product
