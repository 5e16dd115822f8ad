"""The operations of a chain, each written for one question and batched over all that are running."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from revise_vqatd.decoding import lanes
from revise_vqatd.decoding.batching import Batched
from revise_vqatd.decoding.cache import Context
from revise_vqatd.decoding.conversions import Conversion
from revise_vqatd.decoding.decoder import Feed
from revise_vqatd.decoding.int8 import quantise
from revise_vqatd.decoding.precision import best_device, dtype_of, has_fast_bf16
from revise_vqatd.decoding.search import Search, generate, score, select_choice
from revise_vqatd.decoding.t5 import T5Decoder
from revise_vqatd.records import Question, Settings, Step, Weights
from revise_vqatd.vqatd import parts
from revise_vqatd.vqatd.autoencoder import Fused
from revise_vqatd.vqatd.denoiser import CURRENT, situate
from revise_vqatd.vqatd.design import DETR_STRIDE, Design
from revise_vqatd.vqatd.detr import Detr
from revise_vqatd.vqatd.diffusion import Diffusion, Sampling
from revise_vqatd.vqatd.latents import normalise
from revise_vqatd.vqatd.tokens import STEP_TOKENS, Prompt, Tokens

ANSWER_TOKENS = 32
USUAL_TOKENS = 200
CALIBRATION = Question(
    "Which of these animals is best adapted to swim in cold water?", ("a seal", "2 camels", "neither")
)
CALIBRATION_STEP = (
    "Look at the picture: the seal has thick fur and 4 flippers, so it can stay warm in the Arctic Ocean."
)


@dataclass(frozen=True)
class Written:
    """One step, in words."""

    tokens: tuple[int, ...]
    text: str
    probability: float
    """The geometric mean over its tokens."""
    context: Context
    truncated: bool


class Reasoner:
    def __init__(self, weights: Weights, design: Design, settings: Settings) -> None:
        assert weights.vision and settings.sampler and settings.solver_steps and settings.guidance is not None
        device, dtype = best_device(), dtype_of(settings.precision)
        self.tokens = Tokens(weights.base)
        self._int8 = Conversion(weights) if settings.precision == "int8" else None
        self._detr = Detr.load(weights.vision, weights.framing)
        self._detr.to(device, torch.bfloat16 if self._int8 and has_fast_bf16(device) else dtype)
        self._model = parts.load_autoencoder(weights, design, whole=True).to(device, dtype).eval()
        if self._int8:
            quantise(self._model.language, self._int8.tensors, smooth=True)
        self._decoder = T5Decoder(self._model.language)
        self.places = self._decoder.reserve(USUAL_TOKENS, 64, 512)
        self._blank = self._model.fusion.whitening.mean.detach().expand((weights.framing.size // DETR_STRIDE) ** 2, -1)
        self.no_latent = self._blank.new_zeros(design.latent)
        self._search = Search(
            frozenset([self.tokens.eos, self.tokens.answer_mark]),
            STEP_TOKENS,
            beams=settings.beams or 1,
            length_penalty=settings.length_penalty,
        )
        temperature = 1.0 if settings.paper else design.temperature
        self.sampling = Sampling(settings.sampler, settings.solver_steps, settings.guidance, temperature)
        if settings.sampler != "none":
            self._denoiser = parts.load_denoiser(weights, design, whole=True).to(device, dtype).eval()
            self._diffusion = Diffusion(design)
            if self._int8:
                quantise(self._denoiser, self._int8.tensors)
        # On a CPU these take one item at a time: their sums in floating point would depend on the batch.
        items, budget = (self.places, self._decoder.budget) if (gpu := device.type == "cuda") else (1, 1)
        self.see: Batched[bytes, Tensor] = Batched.on(device, lambda pictures: list(self._detr(pictures).to(dtype)), 64)
        text = lanes.for_width(self._decoder.width)
        self.encode: Batched[Sequence[int], Tensor] = Batched(text(self._encode_all), budget, cost=len, waves=gpu)
        """From a step's tokens to its latent."""
        self._fuse = Batched(text(self._fuse_all), budget, cost=lambda item: len(item[0].tokens))
        self._steer = Batched(text(self._steer_all), items)
        self._sample = Batched(lanes.for_width(design.width)(self._sample_all), self.places, waves=gpu)

    async def warm_up(self) -> None:
        """The first pass sets the scales of int8, so it is the same everywhere, and not a user's question."""
        if self._int8:
            (_, context), step = await self.begin(None, CALIBRATION), self.tokens.step(CALIBRATION_STEP)
            opening = await self._opening(context, await self.encode(step))
            await self._decoder.read([replace(opening, tokens=[*opening.tokens, *step[:-1]], targets=step)])
            self._int8.close()

    async def begin(self, features: Tensor | None, question: Question) -> tuple[Fused, Context]:
        """f, and the decoder's context before any step."""
        fused = await self._fuse((self.tokens.prompt(question), features))
        return fused, await self._decoder.remember(fused.states)

    async def draw(self, fused: Fused, earlier: list[Tensor], generator: torch.Generator) -> Tensor:
        """Internal diffusion: R_i, given f and the steps before it."""
        return self.no_latent if self.sampling.sampler == "none" else await self._sample((fused, earlier, generator))

    async def write(self, context: Context, latent: Tensor) -> Written | None:
        """The step that a latent stands for, or None if it is the answer's."""
        best = await generate(self._decoder, await self._opening(context, latent), self._search)
        if best.tokens[0] in self._search.eos:
            return None
        tokens = (*best.tokens[:-1], self.tokens.eos)
        text, probability = self.tokens.text.decode(tokens), math.exp(best.total / len(tokens))
        return Written(tokens, text, probability, best.context, best.is_truncated(self._search))

    async def conclude(self, context: Context, latent: Tensor, options: list[str]) -> Step:
        """The answer that the chain leads to, and its probability: among the `options`, if there are any."""
        [opened], mark = await self._decoder.read([await self._opening(context, latent)]), [self.tokens.answer_mark]
        if options:
            choice_tokens = [self.tokens.encode_choice(option) for option in options]
            logprobs = await score(self._decoder, opened.context, mark, choice_tokens)
            answer, probability = select_choice(options, choice_tokens, logprobs)
            return Step(answer, "", probability)
        search = replace(self._search, max_new_tokens=ANSWER_TOKENS, min_new_tokens=1)
        best = await generate(self._decoder, Feed(opened.context, mark), search)
        return Step(self.tokens.text.decode(best.tokens), "", math.exp(best.total), truncated=best.is_truncated(search))

    async def _opening(self, context: Context, latent: Tensor) -> Feed:
        return Feed(context, [self._decoder.start], steering=await self._steer(latent))

    def _encode_all(self, steps: list[Sequence[int]]) -> list[Tensor]:
        return list(self._model.latents(steps))

    def _steer_all(self, latents: list[Tensor]) -> list[Tensor]:
        return list(self._model.steer(torch.stack(latents)))

    def _fuse_all(self, items: list[tuple[Prompt, Tensor | None]]) -> list[Fused]:
        features = torch.stack([self._blank if own is None else own for _, own in items])
        return self._model.fuse([prompt for prompt, _ in items], features, [own is not None for _, own in items])

    def _sample_all(self, items: list[tuple[Fused, list[Tensor], torch.Generator]]) -> list[Tensor]:
        none = self.no_latent
        known, place = situate([(f.summary, torch.stack([none, *earlier])[1:], none) for f, earlier, _ in items])
        drawn = self._diffusion.sample(self._denoiser, known, place, [item[2] for item in items], self.sampling)
        return list(normalise(drawn[:, CURRENT]).to(none))
