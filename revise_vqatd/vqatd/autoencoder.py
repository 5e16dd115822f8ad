"""All of VQA-TD that handles words: it fuses a question with its picture, and turns steps into latents and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from revise_vqatd.decoding import t5
from revise_vqatd.decoding.fusing import fuse_activations
from revise_vqatd.vqatd.design import Design
from revise_vqatd.vqatd.fusion import Fusion
from revise_vqatd.vqatd.latents import Resampler, Steering, Whitening, normalise
from revise_vqatd.vqatd.tokens import Prompt

CPU_HEAD_TOKENS, GPU_HEAD_TOKENS = 128, 4096


@dataclass(frozen=True)
class Fused:
    """One question with its picture."""

    states: Tensor
    """f, as [word, width]."""
    summary: Tensor
    """f pooled to [3, latent], for the denoiser: all of it, its likely choice, and what it saw."""
    hunch: Tensor
    """The log-probability of each choice before any reasoning."""
    attention: Tensor
    """[word, patch]"""


class Autoencoder(nn.Module):
    def __init__(self, language: Any, vision_width: int, design: Design) -> None:
        super().__init__()
        width = language.config.d_model
        fuse_activations(language)
        self.language, self.fusion = language, Fusion(vision_width, width)
        self.step_resampler, self.question_resampler = Resampler(width, design.latent), Resampler(width, design.latent)
        self.vocabulary, self.steering = Whitening(width), Steering(design.latent, language.decoder)
        self.word_vectors: Tensor = nn.Buffer(language.lm_head.weight.detach(), persistent=False)
        self.sight = nn.Linear(width, design.latent)
        self.wanted, self.offered = nn.Linear(2 * design.latent, width), nn.Linear(width, width)
        self.outline = nn.Linear(2 * design.latent, width)

    def fuse(self, prompts: Sequence[Prompt], features: Tensor, pictured: Sequence[bool]) -> list[Fused]:
        """Eq. 11 to 15. `features` [row, patch, width] are DETR's."""
        text, words, real = self._encode([prompt.tokens for prompt in prompts])
        states, seen, attention = self.fusion(text, features, words.new_tensor(pictured))
        gist = self.question_resampler(states, words, real)
        sight = normalise(self.sight(_shares(real, seen)[:, None].bmm(seen)[:, 0]))
        spans = torch.zeros(len(prompts), max(1, *(len(p.choices) for p in prompts)), words.shape[1], dtype=torch.bool)
        for row, prompt in enumerate(prompts):
            for column, span in enumerate(prompt.choices or [slice(len(prompt.tokens))]):
                spans[row, column, span] = True
        spans = spans.to(words.device)
        offered = self.offered(normalise(_shares(spans, states) @ states))
        scores = (offered @ self.wanted(torch.cat([gist, sight], 1))[..., None])[..., 0].float() / words.shape[2] ** 0.5
        hunch = scores.masked_fill(~spans.any(2), -torch.inf).log_softmax(1)
        with torch.no_grad():
            likely = self.step_resampler(text, words, (hunch.exp()[:, None] @ spans.float())[:, 0])
        summary = torch.stack([gist, likely, sight], 1)
        sizes = ((row, len(prompt.tokens), len(prompt.choices)) for row, prompt in enumerate(prompts))
        return [Fused(states[row, :n], summary[row], hunch[row, :m], attention[row, :n]) for row, n, m in sizes]

    def latents(self, steps: Sequence[Sequence[int]]) -> Tensor:
        """R_i, as [step, latent]. T5's encoder learns from questions alone, and reads a repeated step once."""
        distinct = {step: index for index, step in enumerate(dict.fromkeys(map(tuple, steps)))}
        with torch.no_grad():
            encoded = self._encode(list(distinct))
        return self.step_resampler(*encoded)[[distinct[tuple(step)] for step in steps]]

    def surprisals(self, fused: Sequence[Fused], chains: Sequence[list[list[int]]], latents: Tensor) -> Tensor:
        """The cross-entropy of each token of each step, given f, the steps before it, and its latent."""
        steps = [step for chain in chains for step in chain]
        start = self.language.config.decoder_start_token_id
        lengths = torch.tensor([len(step) for step in steps], device=latents.device)
        hidden = t5.decode(
            self.language.decoder,
            self._embed([token for step in steps for token in (start, *step[:-1])]),
            [sum(map(len, chain)) for chain in chains],
            torch.cat([row.states for row in fused]),
            [len(row.states) for row in fused],
            self.steer(latents).repeat_interleave(lengths, 0),
        )
        labels = torch.tensor([token for step in steps for token in step], device=latents.device)
        return _cross_entropy(hidden, self.word_vectors.to(hidden.dtype), labels)

    def steer(self, latents: Tensor) -> Tensor:
        return self.steering(latents, self.vocabulary)

    def foresight(self, fused: Sequence[Fused], chains: Sequence[Tensor]) -> Tensor:
        """The cosine of each chain's words with those that f's summary foresees. Raising it trains the summary."""
        foreseen = self.outline(torch.stack([row.summary[::2].flatten() for row in fused]))
        words = torch.stack([normalise(self._words(tokens.unique())).sum(0) for tokens in chains])
        return nn.functional.cosine_similarity(foreseen.float(), words.float())

    def _encode(self, sequences: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor, Tensor]:
        """Eq. 11's states and the words' own vectors, both [row, word, width], and the mask of what is not padding."""
        lengths, tokens = [len(row) for row in sequences], [token for row in sequences for token in row]
        states, real = t5.pad(list(t5.encode(self.language.encoder, self._embed(tokens), lengths).split(lengths)))
        return states, t5.pad(list(self._words(tokens).split(lengths)))[0], real

    def _words(self, tokens: list[int] | Tensor) -> Tensor:
        return self.vocabulary(self.word_vectors[tokens].to(self.vocabulary.mean))

    def _embed(self, tokens: list[int]) -> Tensor:
        return self.language.shared(torch.tensor(tokens, device=self.steering.scales.device))


def _cross_entropy(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """The head is frozen, so each token's gradient is taken at once, and the logits are never all in memory."""
    losses, gradients = [], []
    size = CPU_HEAD_TOKENS if hidden.is_cpu else GPU_HEAD_TOKENS
    with torch.no_grad():
        for states, wanted in zip(hidden.split(size), labels.split(size), strict=True):
            scores = (states @ head.T).log_softmax(1, dtype=torch.float32)
            losses.append(-scores.gather(1, wanted[:, None])[:, 0])
            errors = scores.exp_().scatter_add_(1, wanted[:, None], scores.new_full((len(wanted), 1), -1))
            gradients.append(errors.to(head.dtype) @ head)
    return torch.cat(losses) + ((hidden - hidden.detach()) * torch.cat(gradients)).sum(1).float()


def _shares(mask: Tensor, like: Tensor) -> Tensor:
    """Weights that take the mean of what `mask` marks."""
    return (mask / mask.sum(-1, keepdim=True).clamp(min=1)).to(like.dtype)
