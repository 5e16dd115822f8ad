"""What the transformers loops share: rows that may follow a recorded run, and batches of like length."""

from dataclasses import dataclass, field
from typing import NamedTuple

from revise_vqatd.records import Picture, Question, Step


class Recorded(NamedTuple):
    """One pass of a real run. Random weights never stop or converge by themselves, so they are made to follow it."""

    answer: int
    """The same number for the same answer."""
    answer_tokens: int
    explanation_tokens: int


@dataclass(eq=False)
class Row:
    picture: Picture
    question: Question
    script: list[Recorded] | None = None
    steps: list[Step] = field(default_factory=list)


def in_batches(function, items, size, length=lambda _: 0):
    """`function` of batches of items of like `length`. The outputs are in the items' order."""
    order, outputs = sorted(range(len(items)), key=lambda index: length(items[index])), [None] * len(items)
    for batch in (order[start : start + size] for start in range(0, len(order), size)):
        for index, output in zip(batch, function([items[index] for index in batch]), strict=True):
            outputs[index] = output
    return outputs


def limits(lengths, most):
    """Arguments of `generate`. Under a script, a batch runs until its longest row ends, as it does on real weights."""
    forced = max(length or 0 for length in lengths)
    return {"min_new_tokens": forced or 1, "max_new_tokens": forced or most}
