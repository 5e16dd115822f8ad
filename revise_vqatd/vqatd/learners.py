"""VQA-TD's two stages of training, each as a module whose output is the loss of each example.

The autoencoder learns first. The denoiser then learns on its frozen latents, which would collapse under a noise loss.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from revise_vqatd.decoding.precision import dtype_of
from revise_vqatd.records import Example, Tuning, Weights
from revise_vqatd.vqatd import parts
from revise_vqatd.vqatd.autoencoder import Fused
from revise_vqatd.vqatd.denoiser import SUMMARY_PARTS, situate
from revise_vqatd.vqatd.design import DETR_STRIDE, Design
from revise_vqatd.vqatd.detr import Detr
from revise_vqatd.vqatd.diffusion import Diffusion
from revise_vqatd.vqatd.steps import split as split_steps
from revise_vqatd.vqatd.tokens import Tokens

USUAL_TOKENS = 64
"""A chain of this length has a weight of 1. Weight grows with the root of the length."""
HUNCH_WEIGHT = 0.5
SPARE_WORDS = 4000
"""From all over the vocabulary, so that a small sample still spans it."""
T5_PACE = 25
"""T5's tensors differ thirtyfold in size, and it was pretrained with steps in proportion. These keep to that."""


class AutoencoderLearner(nn.Module):
    """Stage one: the fusion, the step latents and the decoder that writes from them."""

    def __init__(self, weights: Weights, design: Design, tuning: Tuning) -> None:
        super().__init__()
        self.design, self.tokens = design, Tokens(weights.base)
        self.autoencoder = parts.load_autoencoder(weights, design, whole=False)
        self._stored = torch.float32 if tuning.precision == "fp32" else torch.bfloat16
        self._blank = torch.zeros(
            (weights.framing.size // DETR_STRIDE) ** 2, len(self.autoencoder.fusion.whitening.mean)
        )
        if not tuning.cached:
            assert weights.vision
            self.detr = Detr.load(weights.vision, weights.framing)
            self.to(dtype_of(tuning.precision))
        self.autoencoder.word_vectors = self.autoencoder.word_vectors.to(dtype_of(tuning.precision))

    def forward(self, examples: Sequence[Example]) -> Tensor:
        model, fused = self.autoencoder, self._fuse(examples)
        chains = [self.tokens.chain(example.explanation, example.answer) for example in examples]
        latents = self._blur(model.latents([step for chain in chains for step in chain]), [len(c) for c in chains])
        labels = [torch.tensor([token for step in chain for token in step], device=latents.device) for chain in chains]
        # Where sentences were dropped, the answer does not follow the last one that is kept.
        loss_mask = [
            token != self.tokens.answer_mark or not has_dropped_steps
            for chain, has_dropped_steps in zip(chains, map(_has_dropped_steps, examples), strict=True)
            for step in chain
            for token in step
        ]
        losses = model.surprisals(fused, chains, latents) * torch.tensor(loss_mask, device=latents.device)
        written = [own.sum() / math.sqrt(USUAL_TOKENS * len(own)) for own in losses.split([len(row) for row in labels])]
        unforeseen = 1 - model.foresight(fused, labels)
        guessed = [_hunch_loss(row, example) for row, example in zip(fused, examples, strict=True)]
        return torch.stack(written) + unforeseen + HUNCH_WEIGHT * torch.stack(guessed)

    def is_truncated(self, example: Example) -> bool:
        return _is_truncated(self.tokens, example)

    def paces(self) -> dict[str, float]:
        language = self.autoencoder.language.named_parameters("autoencoder.language")
        sizes = {name: tensor.detach().float().square().mean().sqrt() for name, tensor in language}
        return {name: 2.0 ** round(math.log2(T5_PACE * max(size.item(), 0.01))) for name, size in sizes.items()}

    def freeze(self, pixels: Sequence[bytes]) -> list[bytes]:
        return [self._save(features=row) for row in self.detr(pixels)]

    def calibrate(self, examples: Sequence[Example]) -> bytes:
        """The tensors that a new model starts from, which depend on a sample of its words and pictures."""
        model = self.autoencoder
        head = model.language.lm_head.weight
        used = [token for example in examples for token in set(self.tokens.text(example.explanation))]
        model.vocabulary.fit(torch.cat([head[used], head[:: max(1, len(head) // SPARE_WORDS)]]))
        if features := [safetensors.torch.load(view)["features"] for example in examples for view in example.views]:
            model.fusion.whitening.fit(torch.cat(features).to(head.device))
        fitted = model.vocabulary.state_dict(prefix="autoencoder.vocabulary.")
        fitted |= model.fusion.whitening.state_dict(prefix="autoencoder.fusion.whitening.")
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in fitted.items()})

    def distil(self, examples: Sequence[Example]) -> list[bytes]:
        """For the denoiser: each example's summary of f and its chain's latents, without the answer's after a cut."""
        chains = [self.tokens.chain(example.explanation, example.answer) for example in examples]
        latents = self.autoencoder.latents([step for chain in chains for step in chain]).split([*map(len, chains)])
        return [
            self._save(summary=row.summary, steps=own[:-1] if _has_dropped_steps(example) else own)
            for example, row, own in zip(examples, self._fuse(examples), latents, strict=True)
        ]

    def export(self, folder: Path) -> None:
        pass

    def _fuse(self, examples: Sequence[Example]) -> list[Fused]:
        features = [safetensors.torch.load(e.views[0])["features"] if e.views else self._blank for e in examples]
        like = self.autoencoder.fusion.whitening.mean
        prompts = [self.tokens.prompt(example.question) for example in examples]
        return self.autoencoder.fuse(
            prompts, torch.stack([f.to(like) for f in features]), [bool(e.views) for e in examples]
        )

    def _blur(self, latents: Tensor, step_counts: list[int]) -> Tensor:
        """A sampled latent is never exact, so the decoder learns to read through noise, and to lean on the question."""
        noise = self.design.latent_noise * torch.rand(len(latents), 1)
        kept = (torch.rand(len(step_counts), 1) >= self.design.latent_dropout).repeat_interleave(
            torch.tensor(step_counts), 0
        )
        scale, offset = (1 - noise**2).sqrt() * kept, noise * torch.randn(latents.shape) * kept
        return latents * scale.to(latents) + offset.to(latents)

    def _save(self, **tensors: Tensor) -> bytes:
        return safetensors.torch.save({name: row.to("cpu", self._stored).contiguous() for name, row in tensors.items()})


def _has_dropped_steps(example: Example) -> bool:
    """Whether the explanation has more sentences than a chain holds. Splitting otherwise removes only white space."""
    kept_text = "".join(split_steps(example.explanation))
    return len("".join(kept_text.split())) < len("".join(example.explanation.split()))


def _is_truncated(tokens: Tokens, example: Example) -> bool:
    chain = tokens.chain(example.explanation, example.answer)
    return _has_dropped_steps(example) or any(step[-1] != tokens.eos for step in chain)


def _hunch_loss(fused: Fused, example: Example) -> Tensor:
    options = example.question.options
    right = [options.index(example.answer)] if example.answer in options else []
    return -fused.hunch[right].sum()


class DenoiserLearner(nn.Module):
    """Stage two. An example's view is what `AutoencoderLearner.distil` made of it."""

    def __init__(self, weights: Weights, design: Design, tuning: Tuning) -> None:
        super().__init__()
        self.denoiser, self.diffusion = parts.load_denoiser(weights, design, whole=False), Diffusion(design)
        self.tokens = Tokens(weights.base)
        self._blank = {"summary": torch.zeros(SUMMARY_PARTS, design.latent), "steps": torch.zeros(1, design.latent)}

    def forward(self, examples: Sequence[Example]) -> Tensor:
        stored = [safetensors.torch.load(example.views[0]) if example.views else self._blank for example in examples]
        device = self.denoiser.positions.device
        chains = [(row["summary"].to(device).float(), row["steps"].to(device).float()) for row in stored]
        clean, place = situate([(summary, steps[:n], steps[n]) for summary, steps in chains for n in range(len(steps))])
        losses = self.diffusion.loss(self.denoiser, clean, place).split([len(steps) for _, steps in chains])
        return torch.stack([own.sum() / math.sqrt(len(own)) / 2 for own in losses])

    def is_truncated(self, example: Example) -> bool:
        return _is_truncated(self.tokens, example)

    def paces(self) -> dict[str, float]:
        return {}

    def freeze(self, pixels: Sequence[bytes]) -> list[bytes]:
        raise NotImplementedError("the denoiser meets no pictures")

    def export(self, folder: Path) -> None:
        pass
