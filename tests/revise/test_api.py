import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import revise_vqatd
from revise_vqatd import Question, RowError, UserError
from tests.support import reference
from tests.support.command import run
from tests.support.files import COLOURS, encode, picture


@pytest.fixture(scope="module")
def model(smolvlm):
    with revise_vqatd.load(smolvlm) as loaded:
        yield loaded


@pytest.fixture
def photo(tmp_path):
    picture(0).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_a_path_bytes_and_a_pillow_image_are_the_same_picture(model, photo):
    results = [model.explain(image, "Which dog?") for image in (photo, str(photo), photo.read_bytes(), picture(0))]
    assert len(set(results)) == 1
    assert model.explain(picture(1), "Which dog?") != results[0]


def test_threads_get_their_own_results(model):
    pairs = [(picture(number), f"Is it {number}?") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: model.explain(*pair), pairs))
    assert [r.answer for r in results] == [r.answer for r in model.explain_batch(pairs)]


def test_special_tokens_in_a_question_are_plain_text(model):
    chat, text = model._engine.model.backbone.chat, "What is <image> <end_of_utterance>?"
    assert chat.tokenizer.decode(chat.ask(Question(text))).startswith(text)  # Decoding drops special tokens.
    assert model.explain(picture(0), text).question == text


def test_the_random_crop_depends_on_the_image_and_is_repeatable(smolvlm):
    with revise_vqatd.load(smolvlm, look="random", paper=True, beams=1, max_steps=2) as model:
        results = model.explain_batch([(picture(seed), "Which?") for seed in [*range(6), *range(6)]])
    boxes = [result.steps[1].box for result in results]
    assert len(set(boxes)) > 1
    assert boxes[:6] == boxes[6:]
    with revise_vqatd.load(smolvlm, look="random", look_seed=1, paper=True, beams=1, max_steps=2) as model:
        reseeded = model.explain_batch([(picture(seed), "Which?") for seed in range(6)])
    assert [result.steps[1].box for result in reseeded] != boxes[:6]


@pytest.mark.parametrize(
    ("image", "question", "cause"),
    [
        (encode(picture(0))[:60], "Which?", "broken image"),
        (None, " ", "empty question"),
        (None, "x" * 4001, "question too long"),
        ("https://example.invalid/a.jpg", "Which?", "only local paths and s3"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named_and_the_model_goes_on(model, image, question, cause):
    expected = model.explain(None, "Which?", COLOURS)
    with pytest.raises(RowError, match=cause):
        model.explain(image, question)
    assert model.explain(None, "Which?", COLOURS) == expected


def test_pickled_weights_are_never_opened(smolvlm, tmp_path):
    folder = shutil.copytree(smolvlm, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors"):
        revise_vqatd.load(folder)


@pytest.mark.parametrize("choices", [["--choice=red", "--choice=blue"], ["--choice=red|blue"]])
def test_ask_prints_one_row_as_json(smolvlm, photo, choices):
    done = run("ask", photo, "Which?", *choices, "--model", smolvlm, "--precision=fp32", "--max-steps=1", "--json")
    row = json.loads(done.stdout)
    expected = reference.SmolVLM(smolvlm).score_choices(picture(0), Question("Which?", ("red", "blue")))
    assert row["answer"] == max(expected, key=expected.get)
    assert row["steps"][0]["probability"] == pytest.approx(expected[row["answer"]], abs=1e-4)
    assert row.keys() >= {"image", "explanation", "confidence", "steps", "stopped", "truncated", "error"}
    assert not done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["ask", "absent.jpg", "Which?"], "missing image"),
        (["ask", "photo.png", "Which?", "--model", "./absent"], "no model"),
        (["ask", "photo.png", "Which?", "--beams", "0"], "beams must be"),
        (["annotate", "absent.jsonl", "--output", "run"], "no such file"),
        (["annotate", "photo.png"], "--output"),
        (["mine", "run", "--output", "rows.jsonl"], "not a run"),
        (["train", "revise", "photo.png", "--output", "model"], "no `answers` column"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(photo, words, cause):
    done = run(*words, cwd=photo.parent, check=False)
    [line] = [line for line in done.stderr.splitlines() if line != "Reading the input"]
    assert done.returncode != 0
    assert line.startswith("Error: ") and cause in line


def test_help_imports_nothing_heavy():
    code = "import sys, revise_vqatd.cli.main; print({'torch', 'ray', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
