"""A tiny VQA-TD, trained by the real command's code on swatches."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import revise_vqatd
from revise_vqatd import Question, UserError
from revise_vqatd.data.source import Source
from revise_vqatd.metrics.results import read_results
from revise_vqatd.metrics.summary import evaluate
from revise_vqatd.pipelines.annotate import Annotation, annotate
from revise_vqatd.pipelines.mine import Mining, mine
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.training.job import train
from revise_vqatd.pipelines.training.recipe import Stage, VqaTdRecipe
from revise_vqatd.records import Placement
from tests.support.files import COLOURS, results, write_lines
from tests.support.swatches import QUESTION, explanation, rows, swatch


@pytest.fixture(scope="module")
def run(vqatd, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    source = Source(write_lines(folder / "rows.jsonl", rows(folder, range(100, 112))))
    annotate(Annotation(source, str(folder / "run"), vqatd))
    return str(folder / "run")


def test_it_learns_what_only_the_picture_can_tell(run):
    for row in results(run).values():
        assert (row["answer"], row["explanation"]) == (row["answers"][0], row["explanations"][0])
        assert [step["answer"] for step in row["steps"]] == ["", "", row["answer"]]
        assert row["stopped"] == "answered"
        assert sum(row["steps"][0]["attention"]) == pytest.approx(1, abs=1e-4)
    scores = evaluate(read_results(run), protocol="scienceqa")
    assert (scores["accuracy"], round(scores["unfiltered"]["rouge_l"])) == (100, 100)


def test_a_row_is_the_same_alone_and_in_a_batch(vqatd, run):
    with revise_vqatd.load(vqatd) as model:
        for row in results(run).values():
            alone = model.explain(row["image"], row["question"], row["choices"] or ())
            assert (alone.explanation, alone.confidence) == (
                row["explanation"],
                row["confidence"],
            )


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "ancestral", "solver_steps": 20},
        {"sampler": "none"},
        {"paper": True},
        {"chains": 3, "beams": 2, "guidance": 0.5},
    ],
)
def test_every_way_of_sampling_finds_the_colour(vqatd, settings):
    with revise_vqatd.load(vqatd, **settings) as model:
        found = model.explain_batch((swatch(seed), Question(QUESTION, tuple(COLOURS))) for seed in (201, 202, 203))
    assert [result.explanation for result in found] == [explanation(colour) for colour in COLOURS]


def test_it_answers_with_no_picture_and_within_any_limit(vqatd):
    with revise_vqatd.load(vqatd) as model:
        result = model.explain(None, "How many?", hint="a dog")
        assert (result.answer, result.explanation, result.steps[0].attention) == ("1", "A dog.", None)
    with revise_vqatd.load(vqatd, max_steps=2) as model:
        result = model.explain(swatch(0), QUESTION, ["<extra_id_0>", "red"])
        assert (result.answer, len(result.steps), result.stopped) == ("red", 2, "limit")


def test_settings_and_models_of_the_other_kind_are_refused(vqatd, smolvlm, swatches, tmp_path):
    with pytest.raises(UserError, match="look does not apply"):
        revise_vqatd.load(vqatd, look="random")
    with pytest.raises(UserError, match="solver-steps does not apply"):
        revise_vqatd.load(smolvlm, solver_steps=3)
    with pytest.raises(UserError, match="idefics3 model, where VQA-TD needs a t5"):
        train(replace(swatches, model=smolvlm, output=str(tmp_path / "model")))
    with pytest.raises(UserError, match="other stages"):
        train(replace(swatches, recipe=VqaTdRecipe(design=swatches.recipe.design, precision="fp32")))
    assert train(swatches)[1] is False


def test_a_folder_that_lacks_tensors_is_refused(vqatd, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(vqatd, tmp_path / "model")
    tensors = load_file(folder / "trained.safetensors")
    save_file(
        {name: tensor for name, tensor in tensors.items() if "denoiser" not in name}, folder / "trained.safetensors"
    )
    with pytest.raises(UserError, match=r"lacks .* denoiser"):
        revise_vqatd.load(folder)


class Interrupted(BaseException):
    pass


@pytest.mark.slow
def test_what_was_mined_trains_it_further_on_two_workers_and_finished_stages_are_not_redone(
    swatches, vqatd, run, tmp_path
):
    mined = str(tmp_path / "mined.jsonl")
    assert mine(Mining(run, mined, min_confidence=0.5, use_gold=False))["kept"] == 9
    course = {"steps": 2, "batch_size": 8, "learning_rate": 1e-5}
    stages = [Stage(part="autoencoder", image_size=64, **course), Stage(part="denoiser", image_size=96, **course)]
    recipe, output = VqaTdRecipe(stages=stages, precision="bf16", zero_stage=2), tmp_path / "model"
    job = replace(
        swatches, source=Source(mined), output=str(output), model=vqatd, recipe=recipe, placement=Placement(workers=2)
    )
    begun, progress = [], Progress()

    def advance(name, *_):
        begun.append(name)
        if begun.count("Caching latents") == 1 and name == "Caching latents":
            raise Interrupted

    progress.advance = advance
    with pytest.raises(Interrupted):
        train(job, progress)
    seen = len(begun)
    facts, _ = train(job, progress)
    assert set(begun[seen:]) - {"Caching latents"} == {"Training the denoiser"}
    assert [stage["part"] for stage in facts["stages"]] == ["autoencoder", "denoiser"]
    assert json.loads(Path(output, "revise_vqatd.json").read_text())["image_size"] == 96
    with revise_vqatd.load(output) as model:
        assert len(model.explain(swatch(300), QUESTION).steps[0].attention) == 9
