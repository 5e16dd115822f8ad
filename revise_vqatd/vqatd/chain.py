"""External diffusion: the chain ⟨Q, I⟩ → R_1 → … → R_n, which ends in the answer."""

import asyncio
import hashlib
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from revise_vqatd.decoding.cache import Context
from revise_vqatd.errors import RowError
from revise_vqatd.interfaces import OnStep
from revise_vqatd.records import Picture, Question, Result, Settings, Step, Stopped
from revise_vqatd.vqatd.autoencoder import Fused
from revise_vqatd.vqatd.reasoner import Reasoner

MOST_REPEATS = 2
"""A sentence may rightly come twice, as when two choices are described alike."""


@dataclass(frozen=True)
class Start:
    """R_0 = ⟨Q, I⟩."""

    question: Question
    fused: Fused
    context: Context
    """The decoder's, before any step."""
    attention: tuple[float, ...] | None


async def reason(
    model: Reasoner, start: Start, max_steps: int, noise: torch.Generator, on_step: OnStep
) -> tuple[list[Step], Stopped]:
    """Section 3.2. Each step is drawn as a latent, written out, and read back, so that the next follows its words."""
    steps: list[Step] = []
    earlier: list[Tensor] = []
    context, latent = start.context, model.no_latent
    stopped: Stopped = "limit"

    def take(step: Step) -> None:
        steps.append(step if steps else replace(step, attention=start.attention))
        on_step(steps[-1])

    while len(steps) < max_steps:
        drawn = await model.draw(start.fused, earlier, noise)
        if not (written := await model.write(context, drawn)):
            latent, stopped = drawn, "answered"
            break
        if not written.text or [step.explanation for step in steps].count(written.text) == MOST_REPEATS:
            stopped = "cycle"
        if stopped == "cycle" or len(steps) == max_steps - 1:
            break
        take(Step("", written.text, written.probability, truncated=written.truncated))
        earlier.append(await model.encode(written.tokens))
        context = written.context
    conclusion = await model.conclude(context, latent, start.question.options)
    take(replace(conclusion, explanation=f"The answer is {conclusion.answer.rstrip('.')}."))
    return steps, stopped


class Chains:
    """The `Explainer` of VQA-TD. A scene is DETR's features, or None without a picture."""

    def __init__(self, model: Reasoner, settings: Settings) -> None:
        assert settings.max_steps and settings.chains
        self.model, self.max_steps, self.chains = model, settings.max_steps, settings.chains
        self.places = max(1, model.places // self.chains)

    async def warm_up(self) -> None:
        await self.model.warm_up()

    async def see(self, picture: Picture | None) -> Tensor | None:
        return await self.model.see(picture.pixels) if picture else None

    async def propose(self, scene: Tensor | None, number: int) -> Question:
        raise RowError("no question: VQA-TD does not ask its own; pass --question")

    async def explain(self, scene: Tensor | None, question: Question, on_step: OnStep) -> Result:
        """Several chains vote, and none is shown before the vote."""
        fused, context = await self.model.begin(scene, question)
        attention = None if scene is None else tuple(fused.attention.float().mean(0).tolist())
        start, show = Start(question, fused, context, attention), on_step if self.chains == 1 else lambda _: None
        seeds = [seed_of(question, number) for number in range(self.chains)]
        chains = await asyncio.gather(*(reason(self.model, start, self.max_steps, seed, show) for seed in seeds))
        votes: dict[str, float] = defaultdict(float)
        for steps, _ in chains:
            votes[steps[-1].answer] += steps[-1].probability / len(chains)
        answer = max(votes, key=votes.__getitem__)
        steps, stopped = next(chain for chain in chains if chain[0][-1].answer == answer)
        for step in steps if self.chains > 1 else ():
            on_step(step)
        explanation = " ".join(step.explanation for step in steps[:-1])
        confidence = _confidence(start, answer, votes[answer])
        truncated = stopped == "limit" or any(step.truncated for step in steps)
        return Result(question.text, answer, explanation, confidence, tuple(steps), stopped, truncated)


def _confidence(start: Start, answer: str, after: float) -> float:
    """A chain makes the decoder sure of whatever it has argued for, so a choice's probability before it counts too."""
    options = start.question.options
    return after * start.fused.hunch[options.index(answer)].exp().item() if options else after


def seed_of(question: Question, chain: int) -> torch.Generator:
    """From the question alone, so that a row's result depends on neither its batch nor its place in the input."""
    digest = hashlib.blake2b(repr((question.all_text, chain)).encode(errors="replace"), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))
