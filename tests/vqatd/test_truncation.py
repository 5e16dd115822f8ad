"""VQA-TD is taught neither an end token where a step is cut, nor an answer where a chain is."""

import pytest
import safetensors.torch
import torch

from revise_vqatd.records import Example, Question, Tuning
from revise_vqatd.vqatd.folder import VqaTd
from revise_vqatd.vqatd.steps import MOST_STEPS
from revise_vqatd.vqatd.tokens import STEP_TOKENS

LONGEST_CHAIN = " ".join(["Yes."] * (MOST_STEPS - 1))
LONGEST_STEP = "Yes" + " dog" * (STEP_TOKENS - 2) + "."


@pytest.fixture(scope="module")
def learner(swatches):
    tuning = Tuning("fp32", train_vision=False, activation_checkpointing=False, cached=True, part="autoencoder")
    return VqaTd.untrained(swatches.recipe.design, 64, MOST_STEPS).learner(False, tuning)


def find_taught_tokens(learner, example, monkeypatch):
    """The tokens of the chain whose cross-entropy has weight in the loss."""
    tokens = [token for step in learner.tokens.chain(example.explanation, example.answer) for token in step]
    token_losses = torch.ones(len(tokens), requires_grad=True)
    monkeypatch.setattr(learner.autoencoder, "surprisals", lambda *_: token_losses)
    [weights] = torch.autograd.grad(learner([example]).sum(), token_losses)
    return [token for token, weight in zip(tokens, weights, strict=True) if weight > 0]


@pytest.mark.parametrize(
    ("explanation", "answer", "end_token_count", "answer_mark_count", "is_truncated"),
    [
        pytest.param(LONGEST_STEP, "red", 2, 1, False, id="step at the limit"),
        pytest.param(LONGEST_CHAIN, "red", MOST_STEPS, 1, False, id="chain at the limit"),
        pytest.param(f"Yes dog{LONGEST_STEP[3:]}", "red", 1, 1, True, id="long step"),
        pytest.param("Yes.", LONGEST_STEP * 2, 1, 1, True, id="long answer"),
        pytest.param(f"{LONGEST_CHAIN} No.", "red", MOST_STEPS, 0, True, id="long chain"),
    ],
)
def test_no_end_is_taught_at_a_cut(
    learner, monkeypatch, explanation, answer, end_token_count, answer_mark_count, is_truncated
):
    example = Example(Question("Which?"), answer, explanation, ())
    taught_tokens = find_taught_tokens(learner, example, monkeypatch)
    assert taught_tokens.count(learner.tokens.eos) == end_token_count
    assert taught_tokens.count(learner.tokens.answer_mark) == answer_mark_count
    assert learner.is_truncated(example) == is_truncated


def test_the_denoiser_is_not_taught_an_answer_after_dropped_steps(learner):
    examples = [Example(Question("Which?"), "red", text, ()) for text in (LONGEST_CHAIN, f"{LONGEST_CHAIN} No.")]
    with torch.no_grad():
        step_counts = [len(safetensors.torch.load(file)["steps"]) for file in learner.distil(examples)]
    assert step_counts == [MOST_STEPS, MOST_STEPS - 1]
