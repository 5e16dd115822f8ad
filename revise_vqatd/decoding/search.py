"""Greedy search, beam search and teacher-forced scoring, each written for one question."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from revise_vqatd.decoding.cache import Context
from revise_vqatd.decoding.decoder import Decoder, Feed
from revise_vqatd.errors import RowError


@dataclass(frozen=True)
class Search:
    """The fields mean what their namesakes do in transformers' `generate`."""

    eos: frozenset[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    beams: int = 1
    length_penalty: float = 1.0


@dataclass(slots=True)
class Hypothesis:
    """Generated tokens, with the log-probability of each."""

    tokens: tuple[int, ...]
    scores: tuple[float, ...]
    total: float
    context: Context
    """Holds the prompt and all of the tokens but the last."""

    def is_truncated(self, search: Search) -> bool:
        """Whether `max_new_tokens` ended the generation before an end token did."""
        return self.tokens[-1] not in search.eos


async def generate(decoder: Decoder, prompt: Feed, search: Search) -> Hypothesis:
    """The best continuation of `prompt`, token for token as `generate` finds it."""
    top = search.beams + len(search.eos)
    readings = await decoder.read([replace(prompt, top=top)])
    running = [Hypothesis((), (), 0.0, readings[0].context)]
    finished: list[tuple[float, Hypothesis]] = []
    for length in range(1, search.max_new_tokens + 1):
        options = [
            (beam.total + score, token, score, beam, reading.context)
            for beam, reading in zip(running, readings, strict=True)
            for token, score in reading.top
            if length > search.min_new_tokens or token not in search.eos
        ]
        options.sort(key=itemgetter(0), reverse=True)
        penalty = length**search.length_penalty
        running = []
        for rank, (total, token, score, beam, context) in enumerate(options):
            longer = Hypothesis((*beam.tokens, token), (*beam.scores, score), total, context)
            if token not in search.eos and length < search.max_new_tokens:
                running.append(longer)
            elif rank < search.beams:
                finished.append((total / penalty, longer))
            if len(running) == search.beams:
                break
        finished = sorted(finished, key=itemgetter(0), reverse=True)[: search.beams]
        if not running or (len(finished) == search.beams and running[0].total / penalty <= finished[-1][0]):
            break
        readings = await decoder.read([Feed(beam.context, beam.tokens[-1:], top=top) for beam in running])
    return finished[0][1]


async def score(decoder: Decoder, context: Context, lead: Sequence[int], texts: Sequence[Sequence[int]]) -> list[float]:
    """The log-probability of each of `texts` after `context` and the tokens of `lead`, of which there must be one."""
    readings = await decoder.read([Feed(context, [*lead, *text[:-1]], targets=text) for text in texts])
    return [sum(reading.targets) for reading in readings]


def pick(options: Sequence[str], scores: Sequence[float]) -> tuple[str, float]:
    """The option with the highest log-probability, and its share of the probability of them all."""
    shares = np.exp(np.subtract(scores, max(scores)))
    return options[int(shares.argmax())], float(1 / shares.sum())


def select_choice(
    choices: Sequence[str], choice_tokens: Sequence[Sequence[int]], logprobs: Sequence[float]
) -> tuple[str, float]:
    """As `pick`, but refuses a winner that has another choice's tokens: T5 has no token for `<` or most scripts."""
    answer, probability = pick(choices, logprobs)
    answer_tokens = choice_tokens[choices.index(answer)]
    for choice, tokens in zip(choices, choice_tokens, strict=True):
        if choice != answer and tokens == answer_tokens:
            raise RowError(f"ambiguous choices: this model's tokenizer gives {answer!r} and {choice!r} the same tokens")
    return answer, probability
