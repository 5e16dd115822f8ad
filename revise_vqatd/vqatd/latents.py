"""How text becomes a latent of fixed size and norm, and how a latent steers T5's decoder.

A latent starts as the sum of its words' vectors in T5's head, whitened, and steering starts by adding that sum back
to the head's input. So before any training, a latent already favours its own words, even names it will never be taught.
"""

from typing import Any

import torch
from torch import Tensor, nn

WAVES = 3
SHRINKAGE, SPANNED = 0.02, 1e-3
FAVOUR = 1.0
"""In nats, the spread of what a new latent adds to the logits of words that it lacks. Its own gain about six."""


def normalise(vectors: Tensor) -> Tensor:
    """To a root mean square of 1."""
    return nn.functional.rms_norm(vectors, vectors.shape[-1:], eps=1e-8)


class Whitening(nn.Module):
    """Fixed, once it has been fitted."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(width), requires_grad=False)
        self.matrix = nn.Parameter(torch.eye(width), requires_grad=False)

    def fit(self, samples: Tensor) -> None:
        variances, directions = torch.linalg.eigh(samples.float().T.cov())
        self.mean.copy_(samples.float().mean(0))
        spanned = variances.median() > SPANNED * variances.mean()  # If not, unseen directions would be blown up.
        floor = SHRINKAGE * variances.median() if spanned else variances.mean().clamp(min=1e-3)
        self.matrix.copy_(directions * (variances.clamp(min=0) + floor).rsqrt() @ directions.T)

    def forward(self, vectors: Tensor, *, centre: bool = True) -> Tensor:
        return (vectors - self.mean if centre else vectors) @ self.matrix


class Resampler(nn.Module):
    """Adds a weighted sum of the words to T5's states summed under a few slow cosines, which keep the word order."""

    def __init__(self, width: int, latent: int) -> None:
        super().__init__()
        self.salience, self.bag = nn.Linear(width, 1), nn.Linear(width, latent, bias=False)
        self.refine = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.project = nn.Linear(WAVES * width, latent)
        nn.init.eye_(self.bag.weight)

    def forward(self, states: Tensor, words: Tensor, weights: Tensor) -> Tensor:
        """From two [row, word, width], and the weight of each word, which is 0 for padding, to [row, latent]."""
        states, weights = normalise(states), weights.float()
        place = (weights.cumsum(1) - weights / 2) / weights.sum(1, keepdim=True)
        orders = torch.arange(WAVES, device=states.device)[:, None]
        weights = (weights / weights.sum(1, keepdim=True).sqrt())[:, None]
        waves = (torch.cos(torch.pi * orders * place[:, None]) * weights).to(states.dtype)
        ordered = self.project((waves @ (states + self.refine(states))).flatten(1) / 4)
        salient = 2 * self.salience(states).sigmoid() * normalise(words)
        return normalise(self.bag((waves[:, :1] @ salient)[:, 0]) + ordered)


class Steering(nn.Module):
    """A latent as one shift for each layer of the decoder, in that layer's own scale, and one for its head."""

    def __init__(self, latent: int, decoder: Any) -> None:
        super().__init__()
        width = decoder.config.d_model
        scales = torch.stack([block.layer[-1].layer_norm.weight.detach().abs().mean() for block in decoder.block])
        self.scales = nn.Buffer(scales[:, None] / 4, persistent=False)
        self.layers, self.head = (
            nn.Linear(latent, len(scales) * width, bias=False),
            nn.Linear(latent, width, bias=False),
        )
        self.gain = FAVOUR if decoder.config.scale_decoder_outputs else FAVOUR * width**-0.5
        nn.init.eye_(self.head.weight)

    def forward(self, latents: Tensor, whitening: Whitening) -> Tensor:
        """[step, layer + 1, width]. A latent of zeros steers nothing."""
        layers = self.layers(latents).unflatten(1, (len(self.scales), -1)) * self.scales.to(latents)
        return torch.cat([layers, whitening(self.head(latents) * self.gain, centre=False)[:, None]], 1)
