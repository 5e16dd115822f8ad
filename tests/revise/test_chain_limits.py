"""VQA-TD's length limits, on a reasoner whose steps are scripted."""

import asyncio
from types import SimpleNamespace

import pytest

from revise_vqatd.records import Question, Settings, Step
from revise_vqatd.vqatd.chain import Chains
from revise_vqatd.vqatd.reasoner import Written
from revise_vqatd.vqatd.tokens import STEP_TOKENS, Tokens
from tests.support import tiny


class ScriptedReasoner:
    """Writes one step for each of `truncated_steps`, then answers. Its context is the number of steps written."""

    places, no_latent = 1, None

    def __init__(self, truncated_steps, truncated_answer):
        self.truncated_steps, self.truncated_answer = truncated_steps, truncated_answer

    async def begin(self, features, question):
        return SimpleNamespace(), 0

    async def draw(self, fused, earlier, generator):
        pass

    async def encode(self, tokens):
        pass

    async def write(self, step_count, latent):
        if step_count == len(self.truncated_steps):
            return None
        return Written((), f"Step {step_count}.", 1.0, step_count + 1, self.truncated_steps[step_count])

    async def conclude(self, context, latent, options):
        return Step("red", "", 1.0, truncated=self.truncated_answer)


@pytest.mark.parametrize(
    ("truncated_steps", "truncated_answer", "expected"),
    [([False, False], False, False), ([True, False], False, True), ([], True, True), ([False] * 3, False, True)],
    ids=["complete", "step", "answer", "max_steps"],
)
def test_a_chain_is_truncated_by_any_of_its_limits(truncated_steps, truncated_answer, expected):
    chains = Chains(ScriptedReasoner(truncated_steps, truncated_answer), Settings(max_steps=3, chains=1))
    assert asyncio.run(chains.explain(None, Question("Which?"), lambda _: None)).truncated == expected


def test_choices_are_whole_and_a_truncated_step_has_no_end_token(tmp_path):
    tokens, long_text = Tokens(tiny.t5(tmp_path)), "~" * (STEP_TOKENS + 1)
    assert tokens.encode_choice(f"{long_text}1") != tokens.encode_choice(f"{long_text}2")
    assert tokens.eos not in tokens.step(long_text)
    assert tokens.step(long_text[1:])[-1] == tokens.eos
