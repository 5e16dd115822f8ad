"""Builds VQA-TD's trained parts, and fills them from a model folder."""

from collections.abc import Callable
from dataclasses import replace

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import T5ForConditionalGeneration

from revise_vqatd.decoding.loading import check_tensor_shapes, load_model
from revise_vqatd.errors import UserError
from revise_vqatd.records import Weights
from revise_vqatd.vqatd import detr
from revise_vqatd.vqatd.autoencoder import Autoencoder
from revise_vqatd.vqatd.denoiser import Denoiser
from revise_vqatd.vqatd.design import Design
from revise_vqatd.vqatd.latents import Whitening

AUTOENCODER_PREFIX, DENOISER_PREFIX = "autoencoder.", "denoiser."


def load_autoencoder(weights: Weights, design: Design, *, whole: bool) -> Autoencoder:
    """T5's layers require a gradient. Its embeddings, head and position biases never change."""
    assert weights.vision
    language = load_model(T5ForConditionalGeneration, replace(weights, trained=None), torch.float32)
    for name, tensor in language.named_parameters():
        tensor.requires_grad_("layer" in name and "relative_attention_bias" not in name)
    for module in language.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    width = detr.config_of(weights.vision).d_model
    return _load(lambda: Autoencoder(language, width, design), AUTOENCODER_PREFIX, weights, whole)


def load_denoiser(weights: Weights, design: Design, *, whole: bool) -> Denoiser:
    return _load(lambda: Denoiser(design), DENOISER_PREFIX, weights, whole)


def _load[Part: nn.Module](build: Callable[[], Part], prefix: str, weights: Weights, whole: bool) -> Part:
    """Unless `whole` is set, the part may be untrained. It then starts from the same seed on every worker.

    A file holds all of a part's trainable tensors or none, and always its fitted whitening layers.
    """
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        part = build()
    if not weights.trained:
        return part
    other_prefix = DENOISER_PREFIX if prefix == AUTOENCODER_PREFIX else AUTOENCODER_PREFIX
    try:
        with safe_open(weights.trained, "pt") as file:
            names = file.keys()
            stored = {name: file.get_tensor(name) for name in names if not name.startswith(other_prefix)}
    except SafetensorError as error:
        raise UserError(f"{weights.trained} is damaged: {error}") from error
    trainable = {prefix + name: tensor.shape for name, tensor in part.named_parameters() if tensor.requires_grad}
    expected = {
        name: tensor.shape
        for module_name, module in part.named_modules()
        if isinstance(module, Whitening)
        for name, tensor in module.named_parameters(prefix + module_name)
    }
    if whole or not trainable.keys().isdisjoint(stored):
        expected |= trainable
    check_tensor_shapes(weights.trained, {name: tensor.shape for name, tensor in stored.items()}, expected)
    # The tensors that are not stored are T5's frozen ones.
    part.load_state_dict({name.removeprefix(prefix): tensor for name, tensor in stored.items()}, strict=False)
    return part
