"""The product's own engine and algorithms, made to follow a script. Only where a text or a recursion ends is forced."""

from collections import deque
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from unittest.mock import patch

from benchmarks.peers.blip2 import reply_tokens
from revise_vqatd import Question, models
from revise_vqatd.decoding import search
from revise_vqatd.decoding.engine import Engine
from revise_vqatd.revise import blip2, recursion, smolvlm
from revise_vqatd.revise.backbone import Reply
from revise_vqatd.vqatd import reasoner


@dataclass(frozen=True)
class Scripted(Question):
    script: tuple = ()
    lengths: deque = field(default_factory=deque)
    """Of the texts that are still to be written."""
    written: list = field(default_factory=list)
    """The prompt and the hypothesis of each."""


running = ContextVar("running")


async def _generate(decoder, prompt, asked):
    question = running.get()
    length = question.lengths.popleft()
    best = await search.generate(
        decoder, prompt, replace(asked, min_new_tokens=length or 1, max_new_tokens=length or 1)
    )
    question.written.append((prompt, best))
    return best if length else replace(best, tokens=(next(iter(asked.eos)),))


class _Backbone:
    """Gives Algorithm 1 the recorded answers in place of the random ones, and makes it sure at the last of them."""

    def __init__(self, backbone):
        self.backbone = backbone

    def __getattr__(self, name):
        return getattr(self.backbone, name)

    async def answer(self, scene, question):
        return await self._pass(question, 0, self.backbone.answer(scene, question))

    async def _pass(self, question, number, answering):
        recorded, apart = question.script[number], isinstance(self.backbone, smolvlm.SmolVLM)
        question.lengths.append(recorded.answer_tokens if apart else reply_tokens(recorded))
        reply = await answering
        verdict = {"answer": f"a{recorded.answer}", "probability": float(number == len(question.script) - 1)}

        async def explain():
            question.lengths.extend([recorded.explanation_tokens] * apart)
            step = await reply.explain()
            return replace(step, explanation=step.explanation or step.answer, **verdict)

        return Reply(
            replace(reply.step, **verdict), explain, lambda step: self._pass(question, number + 1, reply.again(step))
        )


def _load(reference, settings):
    model = models.load_explainer(reference, settings)
    explain = model.explain

    async def follow(scene, question, on_step):
        running.set(question)
        question.lengths.clear()
        if not isinstance(model, recursion.Revise):  # The last step of a chain says that it is the last, and answers.
            *steps, last = question.script
            question.lengths.extend([*(step.explanation_tokens for step in steps), 0, last.answer_tokens])
        return await explain(scene, question, on_step)

    if isinstance(model, recursion.Revise):
        model.backbone = _Backbone(model.backbone)
    model.explain = follow
    return model


@contextmanager
def replaying(reference, settings):
    """Gives an engine, to which `answer` submits rows."""
    with ExitStack() as stack:
        for module in (blip2, smolvlm, reasoner):
            stack.enter_context(patch.object(module, "generate", _generate))
        engine = Engine(lambda: _load(reference, settings))
        stack.callback(engine.close)
        yield engine


def answer(engine, rows, keep=False):
    """With `keep`, returns each row's question, with what was written for it."""
    asked = [Scripted(row.question.text, script=tuple(row.script), written=deque(maxlen=keep * 99)) for row in rows]
    futures = [engine.submit(row.picture, [question])[0] for row, question in zip(rows, asked, strict=True)]
    for row, future in zip(rows, futures, strict=True):
        assert len(future.result().steps) <= len(row.script)
    return asked
