"""ReVisE: answer, explain, look again where the explanation points, and stop when the answer holds."""

from dataclasses import replace

from revise_vqatd.interfaces import OnStep
from revise_vqatd.metrics.answers import normalise
from revise_vqatd.records import Picture, Question, Result, Settings, Step, Stopped
from revise_vqatd.revise.backbone import Backbone

SURE = 0.85
"""An answer at least this probable is not looked at again."""


async def revise[Scene](
    backbone: Backbone[Scene], scene: Scene, question: Question, settings: Settings, on_step: OnStep
) -> tuple[list[Step], Stopped]:
    """Algorithm 1. Every `shortcut` is ours, and `--paper` takes none."""
    shortcut, exact = not settings.paper, bool(question.options)
    steps: list[Step] = []
    reply = await backbone.answer(scene, question)
    while True:
        answer = _get_answer_key(reply.step, exact)
        earlier = [_get_answer_key(step, exact) for step in steps]
        if shortcut and answer in earlier:
            # A pass that only returns to an answer keeps the explanation which that answer had.
            known = steps[earlier.index(answer)]
            steps.append(replace(known, probability=reply.step.probability, box=reply.step.box))
        else:
            steps.append(await reply.explain())
        on_step(steps[-1])
        if earlier[-1:] == [answer]:
            return steps, "repeated"
        if shortcut and answer in earlier:
            return steps, "cycle"
        if shortcut and reply.step.probability >= SURE:
            return steps, "confident"
        if len(steps) == settings.max_steps:
            return steps, "limit"
        reply = await reply.again(steps[-1])


def confidence(steps: list[Step], *, exact: bool = False) -> float:
    """The final answer's mean probability over the passes, counting none in a pass that gave another answer.

    `exact` is for answers that are choices.
    """
    final = _get_answer_key(steps[-1], exact)
    return sum(step.probability for step in steps if final and _get_answer_key(step, exact) == final) / len(steps)


def _get_answer_key(step: Step, exact: bool) -> str:
    """Equal for steps with the same answer. Choices are never normalized: `CO` and `Co` are different choices."""
    return step.answer if exact else normalise(step.answer)


class Revise[Scene]:
    """The `Explainer` that runs Algorithm 1 on a backbone."""

    def __init__(self, backbone: Backbone[Scene], settings: Settings) -> None:
        self.backbone, self.settings, self.places = backbone, settings, backbone.places

    async def warm_up(self) -> None:
        await self.backbone.warm_up()

    async def see(self, picture: Picture | None) -> Scene:
        return await self.backbone.see(picture)

    async def propose(self, scene: Scene, number: int) -> Question:
        return await self.backbone.propose(scene, number)

    async def explain(self, scene: Scene, question: Question, on_step: OnStep) -> Result:
        steps, stopped = await revise(self.backbone, scene, question, self.settings, on_step)
        score = confidence(steps, exact=bool(question.options))
        if not self.settings.paper:
            score *= await self.backbone.fit(scene, question)
        last = steps[-1]
        return Result(question.text, last.answer, last.explanation, score, tuple(steps), stopped, last.truncated)
