"""Questions and chains as T5's tokens."""

from dataclasses import dataclass
from pathlib import Path

from revise_vqatd.decoding.loading import Tokenizer
from revise_vqatd.records import Question
from revise_vqatd.vqatd import steps

STEP_TOKENS = 96
"""The most tokens that are generated for a step, or taught of one."""


@dataclass(frozen=True)
class Prompt:
    """Q: the question, its hint and its choices."""

    tokens: list[int]
    choices: list[slice]


class Tokens:
    def __init__(self, folder: Path) -> None:
        self.text = Tokenizer(folder)
        self.eos, self.answer_mark, self._choice_mark = (
            self.text.markup(mark)[-1] for mark in ("</s>", "<extra_id_0>", "<extra_id_1>")
        )

    def prompt(self, question: Question) -> Prompt:
        tokens, choices = self.text(question.text + (f" Context: {question.hint}" if question.hint else "")), []
        for choice in question.options:
            start = len(tokens)
            tokens += [self._choice_mark, *self.text(choice)]
            choices.append(slice(start, len(tokens)))
        return Prompt([*tokens, self.eos], choices)

    def encode_choice(self, choice: str) -> list[int]:
        """A choice is scored whole, whatever its length."""
        return [*self.text(choice), self.eos]

    def step(self, text: str) -> list[int]:
        """A step that is truncated to `STEP_TOKENS` has no end token, so that training teaches none at the cut."""
        tokens = self.text(text)
        return tokens[:STEP_TOKENS] if len(tokens) > STEP_TOKENS else [*tokens, self.eos]

    def chain(self, explanation: str, answer: str) -> list[list[int]]:
        """R_1 to R_n. The last begins with a mark that no text can hold, and states the answer."""
        return [*map(self.step, steps.split(explanation)), [self.answer_mark, *self.step(answer)]]
