"""SmolVLM's prompt, as tokens. Explaining and training both build it here."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import Any

from revise_vqatd.decoding.decoder import VISUAL
from revise_vqatd.decoding.loading import Tokenizer
from revise_vqatd.errors import RowError
from revise_vqatd.records import Question, Weights
from revise_vqatd.revise.backbone import PAPER_PROMPT, question_text

BRIEF = "{}\nGive a very brief answer."
"""Added to the paper's prompt too, which alone makes SmolVLM answer in sentences."""
MAX_PROMPT_TOKENS = 4_000
PREAMBLE = re.compile(r".{0,1000}(?:[.?!:]\s|\n)[\s\"“]*(?=\w)", re.DOTALL)
"""What comes before the last sentence, such as a hint or an instruction. It is short, since a scene keeps it."""
LEAD_IN = "the image shows"
"""How an untrained model's explanation begins. Left to itself, it often gives no evidence: "it is in the picture"."""


class Chat:
    """`opening` `picture`... `ask(question)` `answer(text)`, or in place of the last, `because(text)` and a reason."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self.tokenizer = tokenizer = Tokenizer(weights.base)
        vision = config.vision_config
        cells = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        edge, label = tokenizer.markup("<fake_token_around_image>"), tokenizer.markup("<global-img>")
        self.opening = tokenizer.markup("<|im_start|>User:")
        self.picture = [*edge, *label, *[VISUAL] * cells, *edge]
        first = len(self.opening) + self.picture.index(VISUAL)
        self.first_picture = slice(first, first + cells)
        self.turn = tokenizer.markup("<end_of_utterance>\nAssistant:")
        self.eos = self.turn[0]
        self.lead_in = "" if weights.trained else LEAD_IN
        self._template = BRIEF.format(PAPER_PROMPT) if weights.paper_prompt else BRIEF

    def ask(self, question: Question, clue: str = "") -> list[int]:
        """`clue` is the explanation of the pass before."""
        note = f"{capitalise(clue)}\n" if clue else ""
        return self.say(note + self._template.format(question_text(question)))

    def preamble(self, question: Question) -> list[int]:
        """The start of `ask(question)` that other questions may have too."""
        if not (found := PREAMBLE.match(question_text(replace(question, choices=())))):
            return []
        start = self.tokenizer(self._template.partition("{}")[0] + found[0])
        pairs = zip(start, self.ask(question), strict=False)  # The last tokens may merge with what follows.
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def say(self, text: str) -> list[int]:
        if len(tokens := self.tokenizer(text)) > MAX_PROMPT_TOKENS:
            raise RowError(f"question too long: {len(tokens):,} tokens; the limit is {MAX_PROMPT_TOKENS:,}")
        return [*tokens, *self.turn]

    def answers(self, texts: Sequence[str]) -> list[list[int]]:
        """As the model would write each, unless that hides a difference between them.

        " 5." is a prefix of " 5.5.", and so could never score lower. Such answers are scored with their end token.
        """
        written = [capitalise(text).removesuffix(".") for text in texts]
        answers = [self.tokenizer(f" {text}.") for text in (written if len(set(written)) == len(texts) else texts)]
        if any(longer[: len(prefix)] == prefix for prefix, longer in pairwise(sorted(answers))):
            return [[*tokens, self.eos] for tokens in answers]
        return answers

    def because(self, answer: str, lead_in: str) -> list[int]:
        return self.tokenizer(f" {capitalise(answer).removesuffix('.')}, because {lead_in}".rstrip())

    def explanation(self, tokens: Sequence[int]) -> str:
        """From what followed `because`. One that was cut short ends with its last whole sentence."""
        text = self.tokenizer.decode(tokens)
        if tokens[-1] != self.eos and ". " in text:
            text = text[: text.rindex(". ") + 1]
        return f"{self.lead_in} {text}".strip()


def capitalise(text: str) -> str:
    return text[:1].upper() + text[1:]
