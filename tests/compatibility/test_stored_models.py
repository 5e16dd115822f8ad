"""A trained model loads only over the base that it was trained on, and only with exactly its own tensors."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import revise_vqatd
from revise_vqatd import UserError, models
from revise_vqatd.data import hub, storage
from revise_vqatd.data.bases import BASE_MAP_VARIABLE
from revise_vqatd.records import Tuning
from revise_vqatd.vqatd import parts
from revise_vqatd.vqatd.folder import VqaTd
from tests.support.files import picture


def write_model(directory, start, tensors, recipe):
    directory.mkdir()
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, directory / hub.TRAINED)
    models.seal(str(directory), start, False, {"recipe": recipe})
    return directory


def write_revise_model(base, directory):
    start = models.find(str(base))
    learner = start.learner(False, Tuning("fp32", train_vision=True, activation_checkpointing=False, cached=False))
    tensors = {name: tensor for name, tensor in learner.named_parameters() if tensor.requires_grad}
    return write_model(directory, start, tensors, {"train_vision": True})


@pytest.fixture
def stored_models(smolvlm, blip2, swatches, tmp_path, monkeypatch):
    """Builds a model by the name of one of its bases, which are copied to `tmp_path / "bases"`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    design = swatches.recipe.design
    originals = {"smolvlm": smolvlm, "blip2": blip2, "t5": design.text, "detr": design.vision}
    bases = {name: shutil.copytree(path, tmp_path / "bases" / name) for name, path in originals.items()}

    def build_model(base_name):
        if base_name in ("smolvlm", "blip2"):
            return write_revise_model(bases[base_name], tmp_path / "model")
        start = VqaTd.untrained(
            design.model_copy(update={"text": str(bases["t5"]), "vision": str(bases["detr"])}), 64, 2
        )
        weights = start.fetch(False)
        autoencoder = parts.load_autoencoder(weights, design, whole=False).named_parameters("autoencoder")
        tensors = {n: t for n, t in autoencoder if t.requires_grad or not n.startswith("autoencoder.language.")}
        tensors |= dict(parts.load_denoiser(weights, design, whole=False).named_parameters("denoiser"))
        return write_model(tmp_path / "model", start, tensors, {})

    return build_model


def explain_once(model_directory):
    with revise_vqatd.load(model_directory, precision="fp32", max_steps=1) as model:
        return model.explain(picture(0), "Which?", ["red", "green"])


def replace_weights(base):
    """Changes one byte, and keeps the file's size and modification time."""
    file = Path(base, "model.safetensors")
    status, content = file.stat(), file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("base_name", ["smolvlm", "t5", "detr"])
def test_replaced_base_weights_are_refused_but_a_touched_base_is_not(stored_models, base_name, tmp_path):
    model_directory, base = stored_models(base_name), tmp_path / "bases" / base_name
    os.utime(base / "model.safetensors", (1, 1))
    (base / "notes.txt").write_text("added later")
    assert str(base) in models.find(str(model_directory)).bases
    replace_weights(base)
    with pytest.raises(UserError, match=rf"{base_name} is not the one .*: model.safetensors differs"):
        revise_vqatd.load(model_directory)


@pytest.mark.parametrize("base_name", ["smolvlm", "t5"])
def test_a_moved_base_is_named_again(stored_models, base_name, tmp_path, monkeypatch):
    model_directory = stored_models(base_name)
    expected = explain_once(model_directory)
    shutil.copytree(tmp_path / "bases", tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "bases")
    with pytest.raises(UserError, match=f"is missing .* set {BASE_MAP_VARIABLE}="):
        revise_vqatd.load(model_directory)
    monkeypatch.setenv(BASE_MAP_VARIABLE, f"/unrelated=/other;{tmp_path}/bases={tmp_path}/moved")
    assert explain_once(model_directory) == expected
    replace_weights(tmp_path / "moved" / base_name)
    with pytest.raises(UserError, match="is not the one"):
        revise_vqatd.load(model_directory)


def test_a_base_that_moved_to_s3_is_verified_there(stored_models, bucket, tmp_path, monkeypatch):
    model_directory = stored_models("smolvlm")
    storage.copy_tree(tmp_path / "bases/smolvlm", f"{bucket}/base")
    monkeypatch.setenv(BASE_MAP_VARIABLE, f"{tmp_path}/bases/smolvlm={bucket}/base")
    assert list(models.find(str(model_directory)).bases) == [f"{bucket}/base"]
    storage.write_bytes(f"{bucket}/base/model.safetensors", b"other weights")
    with pytest.raises(UserError, match="is not the one"):
        models.find(str(model_directory))


@pytest.mark.parametrize(
    ("base_name", "tensor_pattern"),
    [
        ("smolvlm", "connector"),
        ("smolvlm", "vision_model.post_layernorm.bias"),
        ("smolvlm", "vision_model"),
        ("blip2", "query_tokens"),
        ("t5", "vocabulary.matrix"),
        ("t5", "denoiser.positions"),
    ],
)
def test_missing_trained_tensors_are_refused(stored_models, base_name, tensor_pattern):
    file = stored_models(base_name) / hub.TRAINED
    save_file({name: tensor for name, tensor in load_file(file).items() if tensor_pattern not in name}, file)
    with pytest.raises(UserError, match=f"lacks .*{tensor_pattern}"):
        revise_vqatd.load(file.parent, precision="fp32")


@pytest.mark.parametrize(
    ("base_name", "tensor_name", "message"),
    [
        ("smolvlm", "model.renamed.weight", "unknown tensors, such as model.renamed.weight"),
        ("smolvlm", "model.vision_model.post_layernorm.bias", r"shape \[3\], expected \[32\]"),
        ("t5", "autoencoder.renamed.mean", "unknown tensors, such as autoencoder.renamed.mean"),
        ("t5", "renamed.mean", "unknown tensors, such as renamed.mean"),
    ],
)
def test_unknown_and_misshapen_trained_tensors_are_refused(stored_models, base_name, tensor_name, message):
    file = stored_models(base_name) / hub.TRAINED
    save_file(load_file(file) | {tensor_name: torch.zeros(3)}, file)
    with pytest.raises(UserError, match=message):
        revise_vqatd.load(file.parent, precision="fp32")
