"""The Python API's inputs, its handling of bad pairs, and its lifetime."""

import io
import threading
import weakref

import numpy as np
import pytest
from PIL import Image, ImageSequence

import revise_vqatd
from revise_vqatd import Question, RowError, UserError
from revise_vqatd.data.images import decode
from revise_vqatd.data.pictures import read_image_bytes
from revise_vqatd.records import Placement, Settings
from tests.support.files import encode, picture

QUESTION = "Which color?"
PIXELS = np.asarray(picture(0))


@pytest.fixture(scope="module")
def model(smolvlm):
    with revise_vqatd.load(smolvlm, max_steps=1) as loaded:
        yield loaded


def get_texts(results):
    """A heat map's last bits depend on the batch, so whole results cannot be compared."""
    return [result.sentence for result in results]


@pytest.fixture(scope="module")
def expected(model):
    results = get_texts(model.explain(picture(seed), QUESTION) for seed in range(3))
    assert len(set(results)) == 3
    return results


def generate_gif_frames(_):
    picture(0).save(file := io.BytesIO(), "GIF", save_all=True, append_images=[picture(1), picture(2)])
    return ImageSequence.Iterator(Image.open(file))


def generate_into_one_array(_):
    buffer = PIXELS.copy()
    for seed in range(3):
        buffer[:] = picture(seed)
        yield buffer


def generate_into_one_file(directory):
    for seed in range(3):
        picture(seed).save(directory / "frame.png")
        yield directory / "frame.png"


@pytest.mark.parametrize(
    ("method", "generate_frames"),
    [
        ("stream", generate_gif_frames),
        ("stream", generate_into_one_array),
        ("stream", generate_into_one_file),
        ("explain_batch", generate_gif_frames),
        ("explain_batch", generate_into_one_array),
    ],
)
def test_frames_that_reuse_one_object_get_their_own_results(model, expected, tmp_path, method, generate_frames):
    assert get_texts(getattr(model, method)((frame, QUESTION) for frame in generate_frames(tmp_path))) == expected


@pytest.mark.parametrize(
    "image",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)]),
        picture(0).convert("RGBX"),
        bytearray(encode(picture(0))),
        {"bytes": encode(picture(0)), "path": "0.png"},
    ],
    ids=lambda image: type(image).__name__,
)
def test_each_image_type_gives_the_same_pixels(image):
    assert decode(read_image_bytes(image)).tobytes() == PIXELS.tobytes()


@pytest.mark.parametrize("array", [PIXELS[:, :, 0], PIXELS[:, :, :1]])
def test_a_single_channel_array_is_greyscale(array):
    assert np.array_equal(decode(read_image_bytes(array)), PIXELS[:, :, [0, 0, 0]])


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (7, "got int"),
        ({"bytes": None, "path": None}, "got NoneType"),
        (PIXELS.transpose(2, 0, 1), r"got shape \(3, 40, 48\)"),
        (PIXELS - 0.5 - PIXELS.max(), "values from 0 to 1"),
        (Image.open(io.BytesIO(encode(picture(0))[:100])), "broken image"),
        ("", "path is empty"),
    ],
)
def test_an_unusable_image_is_refused_by_its_cause(model, image, cause):
    with pytest.raises(RowError, match=cause):
        model.explain_batch(iter([(image, QUESTION)]))


@pytest.mark.parametrize("choices", [[0, 1.0, 2.5], np.array([0, 1, 2.5]), "0|1|2.5", "[0, 1, 2.5]"], ids=str)
def test_choices_are_converted_as_in_a_table(model, choices):
    assert model.explain(None, QUESTION, choices) == model.explain(None, QUESTION, ["0", "1", "2.5"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"choices": "yes, no"}, "bad choices"),
        ({"choices": 3}, "bad choices"),
        ({"choices": ["a", None]}, "empty choice"),
        ({"choices": [["a", "b"]]}, "bad choice"),
        ({"hint": "\ud83d"}, "bad hint"),
        ({"text": picture(0)}, "bad question"),
    ],
)
def test_a_question_refuses_what_is_not_text(fields, cause):
    with pytest.raises(RowError, match=cause):
        Question(**{"text": QUESTION} | fields)


def test_a_given_answer_column_does_not_reach_the_model():
    assert Question.from_row({"question": QUESTION, "given_answer": "red"}) == Question(QUESTION)


@pytest.fixture
def mixed_pairs(tmp_path):
    return [(picture(0), QUESTION), (tmp_path / "absent.png", QUESTION), (picture(1), " "), (picture(2), QUESTION)]


def test_a_batch_with_bad_pairs_keeps_the_other_results(model, expected, mixed_pairs):
    with pytest.raises(RowError, match=r"missing image.*index 1; 2 of 4") as raised:
        model.explain_batch(mixed_pairs)
    returned = model.explain_batch(mixed_pairs, return_exceptions=True)
    streamed = model.stream(mixed_pairs, return_exceptions=True)
    for first, missing, empty, last in (raised.value.results, returned, streamed):
        assert get_texts([first, last]) == [expected[0], expected[2]]
        assert [str(error).split(":")[0] for error in (missing, empty)] == ["missing image", "empty question"]


def test_a_stream_continues_after_raising(model, expected, mixed_pairs):
    results = model.stream(mixed_pairs)
    assert next(results).sentence == expected[0]
    for cause in ("missing image", "empty question"):
        with pytest.raises(RowError, match=cause):
            next(results)
    assert get_texts(results) == [expected[2]]


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_closed_or_dropped_model_frees_its_thread_and_weights(smolvlm, is_closed):
    other_threads = set(threading.enumerate())
    model = revise_vqatd.load(smolvlm, max_steps=1)
    [thread] = [thread for thread in set(threading.enumerate()) - other_threads if thread.name == "engine"]
    weight = weakref.ref(next(model._engine.model.backbone.model.parameters()))
    model.explain(picture(0), QUESTION)
    if is_closed:
        model.close()
        with pytest.raises(UserError, match="closed"):
            model.explain(None, QUESTION)
    else:
        del model
    assert not thread.is_alive()
    assert weight() is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"precision": "fp16"}, "precision must be one of"),
        ({"look": ""}, "look must be one of"),
        ({"look": "explicit"}, "look must be attended or random"),
        ({"look": "random", "max_steps": 1}, "no effect with max-steps 1"),
        ({"length_penalty": 2}, "no effect with beams 1"),
        ({"length_penalty": float("nan"), "beams": 2}, "finite"),
        ({"length_penalty": 500, "beams": 2}, "from -10 to 10"),
        ({"max_steps": 2.5}, "max-steps must be an integer"),
        ({"beams": "5"}, "beams must be an integer"),
        ({"paper": "false"}, "paper must be one of"),
        ({"chains": 2}, "does not apply"),
        ({"temperature": 1}, "unknown setting 'temperature'"),
    ],
)
def test_a_setting_that_cannot_be_honored_is_refused(smolvlm, settings, cause):
    with pytest.raises(UserError, match=cause):
        revise_vqatd.load(smolvlm, **settings)


@pytest.mark.parametrize("name", ["solver_steps", "guidance", "chains"])
def test_sampler_settings_are_refused_without_a_sampler(name):
    with pytest.raises(UserError, match="no effect with sampler none"):
        Settings(**{name: 2}).check_effective(Settings(sampler="none"))


def test_an_unknown_device_is_refused():
    with pytest.raises(UserError, match="device must be one of"):
        Placement(device="gpu")
