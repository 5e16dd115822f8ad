"""The product's prompt tokens and pixel values against those of the model's `AutoProcessor`."""

import io
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor

from revise_vqatd import Question, models
from revise_vqatd.data import hub
from revise_vqatd.data.pictures import frame
from revise_vqatd.decoding.decoder import VISUAL
from revise_vqatd.decoding.loading import Pixels
from revise_vqatd.records import DEFAULT_MODEL, Weights
from revise_vqatd.revise.chat import Chat
from tests.support import reference
from tests.support.files import encode, picture

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.jpg"))
PUBLISHED_MODELS = [DEFAULT_MODEL, "HuggingFaceTB/SmolVLM-256M-Instruct"]
PROMPTS = {
    Question("What is the dog?"): "What is the dog?\nGive a very brief answer.",
    Question("Which?", ("red", "x < 3"), "A table."): (
        "Context: A table.\nWhich?\nOptions: red, x < 3.\nGive a very brief answer."
    ),
}
MAX_MEAN_ERROR = 1.5 * 2 / 255
"""1.5 levels of 255, on the normalized scale of -1 to 1. Each of two resampling passes rounds by up to half a level."""


def load_processors(name):
    """Returns the product's chat format and image settings, and the `AutoProcessor`. No weights are fetched."""
    model = models.find(name)
    directory = hub.fetch(model.name, model.revision, hub.SETTINGS)
    chat = Chat(Weights(directory, None, model.framing, False), AutoConfig.from_pretrained(directory))
    return chat, model.framing, AutoProcessor.from_pretrained(directory)


def compute_pixel_values(image_bytes, framing):
    return Pixels(framing)([frame(image_bytes, framing)], torch.zeros(0))[0]


@pytest.fixture(scope="module", params=["tiny", *(pytest.param(n, marks=pytest.mark.slow) for n in PUBLISHED_MODELS)])
def processors(request, smolvlm):
    return load_processors(smolvlm if request.param == "tiny" else request.param)


@pytest.mark.parametrize("image_count", [1, 2])
@pytest.mark.parametrize("question", PROMPTS)
def test_prompt_tokens_equal_those_of_the_chat_template(processors, question, image_count):
    chat, _, processor = processors

    inputs = reference.build_chat_inputs(processor, [picture(0)] * image_count, PROMPTS[question])
    tokens = [*chat.opening, *chat.picture * image_count, *chat.ask(question)]
    actual = [processor.image_token_id if token == VISUAL else token for token in tokens]
    assert actual == inputs.input_ids[0].tolist()


def test_a_prompt_with_no_image_lacks_only_the_space_after_the_role(processors):
    chat, _, processor = processors
    question, text = next(iter(PROMPTS.items()))
    expected = processor.decode(reference.build_chat_inputs(processor, [], text).input_ids[0])
    assert processor.decode([*chat.opening, *chat.ask(question)]) == expected.replace("User: ", "User:")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_pixel_values_equal_those_of_the_processor(processors, path):
    _, framing, processor = processors
    image = Image.open(path).convert("RGB")
    actual = compute_pixel_values(encode(image), framing)
    expected = reference.build_chat_inputs(processor, [image], "?").pixel_values[0, 0]
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
    # By default the processor resamples twice, through an intermediate size, so the two differ by rounding and ringing.
    resampled_twice = processor.image_processor([image], do_image_splitting=False, return_tensors="pt").pixel_values
    assert (actual - resampled_twice[0, 0]).abs().mean() < MAX_MEAN_ERROR


def test_a_jpeg_that_is_reduced_while_decoding_stays_close_to_the_processor(processors):
    _, framing, processor = processors
    jpeg = encode(Image.open(EXAMPLES[0]).resize((5 * framing.size,) * 2), "JPEG")
    expected = reference.build_chat_inputs(processor, [Image.open(io.BytesIO(jpeg))], "?").pixel_values[0, 0]
    assert (compute_pixel_values(jpeg, framing) - expected).abs().mean() < MAX_MEAN_ERROR


def test_blip2_pixel_values_equal_those_of_the_processor(blip2):
    image = Image.open(EXAMPLES[0]).convert("RGB")
    expected = AutoProcessor.from_pretrained(blip2)(image, return_tensors="pt").pixel_values[0]
    actual = compute_pixel_values(encode(image), models.find(blip2).framing)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_no_choice_is_scored_as_a_prefix_of_another(processors):
    chat, _, _ = processors
    shorter, longer = chat.answers(["5", "5.5"])
    assert longer[: len(shorter)] != shorter
    assert len({tuple(tokens) for tokens in chat.answers(["co", "Co", "CO", "co."])}) == 4
