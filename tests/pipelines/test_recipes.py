from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from revise_vqatd.errors import UserError
from revise_vqatd.pipelines.training.lessons import PADDING, order
from revise_vqatd.pipelines.training.recipe import Recipe, VqaTdRecipe, read_recipe

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.mark.parametrize("data_set", ["vqax", "aokvqa", "esnlive", "vcr"])
def test_the_papers_recipes(data_set):
    recipe = read_recipe(str(JOBS / f"revise-{data_set}.yaml"), Recipe())
    assert (recipe.paper, recipe.epochs, recipe.learning_rate, recipe.train_vision) == (True, 6, 1e-5, True)


def test_the_cpu_recipe_caches_features():
    assert read_recipe(str(JOBS / "revise-cpu.yaml"), Recipe()).feature_cache


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch: 3", "unknown key epoch; did you mean epochs"),
        ("epochs: many", "epochs: Input should be a valid integer"),
        ("feature_cache: true", "needs train_vision: false"),
        ("epochs: 1\nseed: 2\nepochs: 3", "line 3: the key epochs is repeated"),
        ("- epochs", "keys and values"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, text, cause):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_recipe(str(tmp_path / "recipe.yaml"), Recipe())


def test_the_documented_defaults_none_and_all_mean_no_value(tmp_path):
    (tmp_path / "recipe.yaml").write_text("feature_folder: none\nsteps: None\nfraction: all")
    assert read_recipe(str(tmp_path / "recipe.yaml"), Recipe()).model_dump() == Recipe().model_dump()
    (tmp_path / "recipe.yaml").write_text("feature_folder: none")
    assert read_recipe(str(tmp_path / "recipe.yaml"), VqaTdRecipe()).feature_folder is None


def test_vqatds_recipes():
    assert read_recipe(str(JOBS / "vqatd-cpu.yaml"), VqaTdRecipe()).identity() == VqaTdRecipe().identity()
    _, *stages = read_recipe(str(JOBS / "vqatd-paper.yaml"), VqaTdRecipe()).stages
    assert [(stage.image_size, stage.warmup * stage.steps) for stage in stages] == [(256, 5000), (512, 5000)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("design: {layer: 3}", "design: unknown key layer; did you mean layers"),
        ("stages: [{part: denoiser, epoch: 3}]", "stage 1: unknown key epoch; did you mean epochs"),
        ("stages: [{part: denoiser, image_size: 100}]", "stage 1: image_size: .* multiple of 32"),
        ("stages: [{part: autoencoder}]", "the last stage must train the denoiser"),
        ("epochs: 3", "epochs belongs to a stage"),
    ],
)
def test_a_mistake_in_a_recipe_of_vqatd_names_its_place(tmp_path, text, cause):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_recipe(str(tmp_path / "recipe.yaml"), VqaTdRecipe())


def test_the_rate_is_cut_tenfold_whenever_the_validation_loss_fails_to_fall():
    recipe = Recipe(learning_rate=1, decay="plateau", warmup=0)
    losses = [3, 2, 2.5, 1, 1]
    assert [recipe.rate_at(9, 10, losses[:n]) for n in range(1, 6)] == pytest.approx([1, 1, 0.1, 0.1, 0.01])


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 5), st.integers(0, 3))
def test_each_step_has_the_same_rows_for_any_number_of_workers(count, batch_size, workers, epoch):
    recipe = Recipe(batch_size=batch_size)
    alone = order(count, recipe, epoch, 0, 1)
    shared = np.hstack([order(count, recipe, epoch, rank, workers) for rank in range(workers)])
    assert [set(step) - {PADDING} for step in shared] == [set(step) - {PADDING} for step in alone]
    assert sorted(shared[shared != PADDING]) == list(range(count))
