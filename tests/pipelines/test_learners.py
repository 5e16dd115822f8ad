"""Each learner's loss against transformers' own `labels=` loss, on inputs from `AutoProcessor`."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from revise_vqatd import models
from revise_vqatd.records import Example, Question, Tuning
from tests.support import tiny
from tests.support.files import picture

IGNORED = -100
TOKEN_LIMIT = 256
TUNING = Tuning("fp32", train_vision=False, activation_checkpointing=False, cached=False)
IMAGE = picture(0, size=(32, 32))
QUESTION = "What is the color?"
EXPLANATIONS = ["the dog has stripes", " ".join(["dog"] * 255 + ["cat"]), " ".join(["dog"] * 300)]
"""Short, at the limit, and past it. They go in one batch, so that padding is tested too."""


def compute_learner_losses(model_directory):
    learner = models.find(model_directory).learner(False, TUNING).eval()
    examples = [Example(Question(QUESTION), "red", text, (IMAGE.tobytes(),)) for text in EXPLANATIONS]
    return learner(examples).detach(), [learner.is_truncated(example) for example in examples]


def load_reference(model_directory):
    model = AutoModelForImageTextToText.from_pretrained(model_directory, dtype=torch.float32)
    return model.eval().requires_grad_(False), AutoProcessor.from_pretrained(model_directory)


def encode_text(processor, text):
    return processor.tokenizer(text, add_special_tokens=False).input_ids


def encode_explanation(processor, text):
    """An end token follows only an explanation that is whole."""
    tokens = encode_text(processor, text)
    return tokens[:TOKEN_LIMIT] if len(tokens) > TOKEN_LIMIT else [*tokens, processor.tokenizer.eos_token_id]


def test_smolvlm_loss_equals_transformers_loss(smolvlm):
    model, processor = load_reference(smolvlm)
    content = [{"type": "image"}, {"type": "text", "text": f"{QUESTION}\nGive a very brief answer."}]
    chat = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=chat, images=[IMAGE], do_image_splitting=False, size={"longest_edge": 32})
    prompt, pixel_values = list(inputs["input_ids"][0]), torch.as_tensor(inputs["pixel_values"][0])[None]
    expected = []
    for text in EXPLANATIONS:
        explanation = encode_explanation(processor, f" {text}")
        input_ids = [*prompt, *encode_text(processor, " Red, because"), *explanation]
        # The answer is taught with a full stop, as the model gives it. "because" is supplied, so it is not taught.
        labels = [*[IGNORED] * len(prompt), *encode_text(processor, " Red."), IGNORED, *explanation]
        expected.append(model(torch.tensor([input_ids]), pixel_values=pixel_values, labels=torch.tensor([labels])).loss)
    losses, truncated = compute_learner_losses(smolvlm)
    torch.testing.assert_close(losses, torch.stack(expected), atol=1e-4, rtol=0)
    assert truncated == [False, False, True]


@pytest.mark.parametrize("language_model", ["t5", "opt"])
def test_blip2_loss_equals_transformers_loss(language_model, tmp_path):
    model_directory = tiny.blip2(tmp_path, opt=language_model == "opt")
    model, processor = load_reference(model_directory)
    text = f"Answer the question by reasoning step by step. Question: {QUESTION} Answer:"
    inputs = processor(images=IMAGE, text=text, return_tensors="pt")
    prompt, space = inputs["input_ids"][0].tolist(), " " if language_model == "opt" else ""
    expected, expected_truncated = [], []
    for text in EXPLANATIONS:
        reply = [*encode_text(processor, f"{space}red because"), *encode_explanation(processor, space + text)]
        input_ids, labels = (prompt + reply, [IGNORED] * len(prompt) + reply) if space else (prompt, reply)
        expected.append(model(inputs["pixel_values"], torch.tensor([input_ids]), labels=torch.tensor([labels])).loss)
        expected_truncated.append(reply[-1] != processor.tokenizer.eos_token_id)
    losses, truncated = compute_learner_losses(model_directory)
    torch.testing.assert_close(losses, torch.stack(expected), atol=1e-4, rtol=0)
    assert truncated == expected_truncated
    assert (truncated[0], truncated[2]) == (False, True)
