"""`Linear` layers in int8, on oneDNN.

Each token has its own scale and integer sums are exact, so a row's result does not depend on its batch. A token's few
large numbers would leave the others too few levels, so inputs and weights are rotated to spread them, as in QuaRot.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from revise_vqatd.decoding import products

ROTATED = 16
"""Channels that are mixed. More cost time, and gained next to nothing in SmolVLM."""
TINY = 1e-12
ROUNDER = 1.5 * 2**23 + products.ZERO
"""Added to a small float, it leaves the nearest integer, counted from the zero point, in the lowest byte."""
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q", "k", "v"), ("wi_0", "wi_1"))
"""Layers of one module that read the same input, and so can be one product."""
CROSS_ATTENTION = "EncDecAttention"
ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), torch.ops.aten.silu_),
    "GELU": partial(torch.ops.aten.gelu_, approximate="tanh"),
}
GRAIN, VECTOR = 32768, 64
"""torch gives a thread at least so many numbers, and takes at most so many in one step."""


def quantise(module: nn.Module, converted: dict[str, Tensor], *, smooth: bool = False) -> None:
    """Swaps every `Linear` under `module`. Its tensors come from `converted`, or are made and added to it.

    With `smooth`, the channels that are large in a layer's first input are scaled down, as in SmoothQuant.
    """
    for path, parent in list(module.named_modules(prefix=type(module).__name__)):
        children = dict(parent.named_children())
        for names in (("k", "v"),) if path.endswith(CROSS_ATTENTION) else SIBLINGS:
            if all(isinstance(children.get(name), nn.Linear) for name in names):
                linears: list[Any] = [children.pop(name) for name in names]
                whole = Int8Linear(linears, converted, f"{path}.{names[0]}", smooth)
                joint = _Joint(whole, [linear.out_features for linear in linears])
                for index, name in enumerate(names):
                    setattr(parent, name, _Call(partial(joint.part, index)))
        for name, child in children.items():
            if isinstance(child, nn.Linear):
                setattr(parent, name, _Call(Int8Linear([child], converted, f"{path}.{name}", smooth)))
            elif (function := ACTIVATIONS.get(type(child).__name__)) and getattr(child, "approximate", "") != "none":
                setattr(parent, name, _Call(partial(steadily, function)))


def steadily(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """An elementwise `function` that works in place, applied so that every number takes the vector code.

    torch's scalar code, for what is left at the end of a thread's share, differs in the last bit. Which numbers are
    left depends on the batch, and int8's rounding would make other words of that bit.
    """
    count = inputs.numel()
    flat = inputs.new_empty(count + -count % VECTOR)
    outputs, even = flat[:count].view(inputs.shape).copy_(inputs), count - count % (GRAIN * torch.get_num_threads())
    for part in (flat[:even], *flat[even:].split(GRAIN)) if count > GRAIN else (flat,):
        function(part)
    return outputs


class _Call(nn.Module):
    weight = None  # T5 looks for one.

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class _Joint(threading.local):
    """Sibling layers. The first to be given an input computes the outputs of all, for its own thread."""

    def __init__(self, linear: Int8Linear, sizes: list[int]) -> None:
        self._linear, self._sizes = linear, sizes
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs:
            self._outputs = dict(enumerate(self._linear(inputs).split_with_sizes(self._sizes, -1)))
        outputs = self._outputs.pop(index)
        self._inputs = inputs if self._outputs else None
        return outputs


class Int8Linear:
    """One or more layers that read the same input, side by side."""

    def __init__(self, linears: Sequence[Any], converted: dict[str, Tensor], name: str, smooth: bool) -> None:
        self._converted, self._name = converted, name
        self._bias = None if linears[0].bias is None else torch.cat([own.bias.detach() for own in linears]).float()
        self._unpacked: list[Tensor] = [linear.weight.detach() for linear in linears]
        self._tiny, self._top, self._rounder = map(torch.tensor, (TINY, 127.0, ROUNDER))
        self._rotation = _hadamard(math.gcd(linears[0].in_features, ROTATED))
        if name in converted:
            self._pack()
        elif not smooth:
            self._convert(None)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._unpacked:
            self._convert(inputs)
        if self._damping is not None:
            inputs = inputs * self._damping
        rows = self._rotated(inputs)
        scale = torch.maximum(rows.amax(1, True), rows.amin(1, True).neg_()).add_(self._tiny).div_(self._top)
        outputs = self._product(rows.div_(scale).add_(self._rounder).view(torch.int32).byte()).mul_(scale)
        return (outputs if self._bias is None else outputs.add_(self._bias)).view(*inputs.shape[:-1], -1)

    def _rotated(self, rows: Tensor) -> Tensor:
        """As [row, channel]. Each row is a product of its own, of the same shape in any batch."""
        grids = rows.reshape(-1, len(self._rotation), rows.shape[-1] // len(self._rotation))
        return torch.bmm(self._rotation.expand(len(grids), -1, -1), grids).flatten(1)

    def _convert(self, sample: Tensor | None) -> None:
        weight, made = torch.cat(self._unpacked).float(), {}
        if sample is not None:
            scale = _smoothing(sample, weight)
            weight, made[".damping"] = weight.mul_(scale), 1 / scale
        weight = self._rotated(weight)
        made[".scales"] = products.peaks(weight).add_(TINY) / 127
        made[""] = weight.div_(made[".scales"][:, None]).round_().to(torch.int8)
        self._converted |= {self._name + suffix: tensor for suffix, tensor in made.items()}
        self._pack()

    def _pack(self) -> None:
        scales, damping = self._converted[f"{self._name}.scales"], self._converted.get(f"{self._name}.damping")
        self._product, self._unpacked = products.pack(self._converted[self._name], scales.clone()), []
        self._damping = None if damping is None else damping.clone()


def _hadamard(size: int) -> Tensor:
    """Orthonormal, for a `size` that is a power of two."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return reduce(torch.kron, [pair] * (size.bit_length() - 1), torch.ones(1, 1)) / math.sqrt(size)


def _smoothing(sample: Tensor, weight: Tensor) -> Tensor:
    """What to divide each input channel by, and to multiply its weights by."""
    size = nn.functional.normalize(sample.flatten(0, -2), dim=1).pow(4).mean(0).pow(0.25)
    ratio = size.clamp(min=size.median() / 2 + TINY) / weight.square().mean(0).sqrt().clamp(min=1e-5)
    # Coarse steps, so that machines whose arithmetic differs in the last bit arrive at the same scales.
    return torch.exp2((ratio / ratio.median()).log2().round() / 2)
