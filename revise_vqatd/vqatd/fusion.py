"""Eq. 12 to 15: each word attends to the picture, and a gate mixes what it finds into the word."""

import math

import torch
from torch import Tensor, nn

from revise_vqatd.vqatd.latents import Whitening

GRID = 8
"""Of the position embeddings, which are interpolated for other sizes."""
TEXT_SIZE = 0.2
"""The root mean square of T5's states, roughly. The picture's are scaled to match."""


class Fusion(nn.Module):
    def __init__(self, vision_width: int, width: int) -> None:
        super().__init__()
        self.whitening = Whitening(vision_width)
        """Of DETR's features, in whose faintest directions alone one map or diagram differs from the next."""
        self.positions = nn.Parameter(torch.zeros(1, width, GRID, GRID))
        self.w_h = nn.Linear(vision_width, width)
        self.query = nn.Linear(width, width)
        self.w_l, self.w_v = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        nn.init.normal_(self.w_h.weight, std=vision_width**-0.5)
        nn.init.constant_(self.w_l.bias, -1.5)  # Nearly shut, so that T5 starts as it was pretrained.

    def forward(self, words: Tensor, features: Tensor, pictured: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From H_l [row, word, width] and DETR's [row, patch, width]: f, H_v^att, and the attention [row, word, patch].

        A row that is not `pictured` keeps its words as they are.
        """
        side = math.isqrt(features.shape[1])
        positions = nn.functional.interpolate(self.positions, side, mode="bilinear").flatten(2).mT
        picture = self.w_h(self.whitening(features)) + positions  # Eq. 12
        asked = self.query(words / TEXT_SIZE)
        attention = (asked @ picture.mT / math.sqrt(words.shape[2])).softmax(2)  # Eq. 13
        seen = attention @ picture * pictured[:, None, None]
        gate = torch.sigmoid(self.w_l(words) + self.w_v(seen)) * pictured[:, None, None]  # Eq. 14
        return (1 - gate) * words + gate * seen * TEXT_SIZE, seen, attention  # Eq. 15
