"""ε_θ(f_t, r_t, t) of Section 4.4: one transformer of DiT blocks that denoises f and r = R_i ⊕ R_(i-1) together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from revise_vqatd.vqatd.design import Design
from revise_vqatd.vqatd.steps import MOST_STEPS

SUMMARY_PARTS = 3
PARTS = SUMMARY_PARTS + 2
"""Of a sample: those of f's summary, then R_(i-1), then R_i."""
CURRENT = PARTS - 1
HALVES = [SUMMARY_PARTS, 2]
"""How many of them are f, and how many are r."""
TIME_WAVES = 32


@dataclass(frozen=True)
class Place:
    """Where in their chains some steps stand."""

    number: Tensor
    """[row], from 0."""
    earlier: Tensor
    """[row, latent]: the sum of the steps before R_(i-1), which alone would not tell a chain what it has covered."""


def situate(steps: Sequence[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Place]:
    """Samples [row, part, latent] and their place, from each step's f, the steps before it, and its own latent."""
    samples = [torch.cat([summary, before[-1:].sum(0, keepdim=True), own[None]]) for summary, before, own in steps]
    numbers = torch.tensor([len(before) for _, before, _ in steps], device=samples[0].device)
    return torch.stack(samples), Place(numbers, torch.stack([before[:-1].sum(0) for _, before, _ in steps]))


class Block(nn.Module):
    """Attention and an MLP, each under a scale and shift, and behind a gate that starts at zero."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.modulation = heads, _zeroed(nn.Linear(width, 6 * width))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = self.modulation(condition)[:, None].chunk(6, 2)
        qkv = self.qkv(_modulate(tokens, scale, shift)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = qkv.float()
        attended = (query @ key.mT * query.shape[3] ** -0.5).softmax(3) @ value
        tokens = tokens + gate * self.out(attended.transpose(1, 2).flatten(2).to(tokens.dtype))
        return tokens + mlp_gate * self.mlp(_modulate(tokens, mlp_scale, mlp_shift))


class Denoiser(nn.Module):
    """A token holds the same patch of each part of f, or of each part of r."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        width, self.patch = design.width, design.patch * design.slot_width
        self.patchify = nn.ModuleList(nn.Linear(parts * self.patch, width) for parts in HALVES)
        self.positions = nn.Parameter(0.1 * torch.randn(len(HALVES) * design.slots // design.patch, width))
        self.times = nn.Sequential(nn.Linear(3 * 2 * TIME_WAVES, width), nn.SiLU(), nn.Linear(width, width))
        self.numbers, self.earlier = nn.Embedding(MOST_STEPS, width), nn.Linear(design.latent, width)
        self.activation = nn.SiLU()
        self.blocks = nn.ModuleList(Block(width, design.heads) for _ in range(design.layers))
        self.modulation = _zeroed(nn.Linear(width, 2 * width))
        self.unpatchify = nn.ModuleList(_zeroed(nn.Linear(width, 2 * parts * self.patch)) for parts in HALVES)
        nn.init.normal_(self.numbers.weight, std=0.3)

    def forward(self, parts: Tensor, times: Tensor, place: Place) -> tuple[Tensor, Tensor]:
        """From [row, part, latent], and the times [row, 3] of f, R_(i-1) and R_i: the prediction and its variance."""
        like = self.positions
        halves = parts.to(like.dtype).unflatten(2, (-1, self.patch)).transpose(1, 2).split(HALVES, 2)
        f, r = (embed(half.flatten(2)) for embed, half in zip(self.patchify, halves, strict=True))
        angles = times[..., None] * torch.logspace(-1, -3.5, TIME_WAVES, device=like.device)
        condition = self.times(torch.cat([angles.cos(), angles.sin()], 2).flatten(1).to(like.dtype))
        earlier = self.earlier((place.earlier / (1 + place.number[:, None]).sqrt()).to(like.dtype))
        condition = self.activation(condition + self.numbers(place.number) + earlier + f.mean(1))
        tokens = torch.cat([f, r + f], 1) + like
        for block in self.blocks:
            tokens = block(tokens, condition)
        tokens = _modulate(tokens, *self.modulation(condition)[:, None].chunk(2, 2))
        outputs = torch.cat([out(half) for out, half in zip(self.unpatchify, tokens.chunk(2, 1), strict=True)], 2)
        prediction, variance = outputs.float().unflatten(2, (PARTS, 2, -1)).transpose(1, 2).unbind(3)
        return prediction.flatten(2), variance.flatten(2)


def _modulate(tokens: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, nn.functional.layer_norm(tokens, tokens.shape[-1:]), 1 + scale)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
