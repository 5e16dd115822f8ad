"""From a model's files to its weights, its tokens and its pixels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils import logging

from revise_vqatd.decoding.transfers import send
from revise_vqatd.errors import UserError
from revise_vqatd.records import Framing, Weights

TRAINED_MODULES: dict[str, tuple[str, ...]] = {
    "idefics3": ("model.connector.",),
    "blip-2": ("query_tokens", "qformer.", "language_projection."),
}
"""By `model_type`: the prefixes of the tensors that every trained file holds. The vision encoder's are optional."""


def load_model(kind: Any, weights: Weights, dtype: torch.dtype | str) -> Any:
    """The base model, with any trained tensors in place of its own. No pickle is read, and no kernel downloaded."""
    logging.disable_progress_bar()
    try:
        model, report = kind.from_pretrained(
            weights.base, dtype=dtype, use_safetensors=True, use_kernels=False, output_loading_info=True
        )
        trained = load_file(weights.trained) if weights.trained else {}
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot load the model's safetensors weights: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"the model at {weights.base} lacks {len(missing)} tensors, such as {missing[0]}")
    if weights.trained:
        prefixes = TRAINED_MODULES[model.config.model_type]
        if any("vision_model." in name for name in trained):
            prefixes = (*prefixes, "vision_model.", "model.vision_model.")
        expected = {name: tensor.shape for name, tensor in model.named_parameters() if name.startswith(prefixes)}
        check_tensor_shapes(weights.trained, {name: tensor.shape for name, tensor in trained.items()}, expected)
        model.load_state_dict(trained, strict=False, assign=True)  # The other tensors are the base's.
    return model.requires_grad_(False)


def check_tensor_shapes(
    file: Path | str, actual: Mapping[str, Sequence[int]], expected: Mapping[str, Sequence[int]]
) -> None:
    """Raises a UserError unless `file`, whose tensors have the `actual` shapes, holds exactly the `expected` ones."""
    if missing := sorted(expected.keys() - actual.keys()):
        raise UserError(f"{file} lacks {len(missing)} tensors, such as {missing[0]}")
    if unknown := sorted(actual.keys() - expected.keys()):
        raise UserError(f"{file} has {len(unknown)} unknown tensors, such as {unknown[0]}")
    for name, shape in expected.items():
        if list(actual[name]) != list(shape):
            raise UserError(f"{file} has {name} with shape {list(actual[name])}, expected {list(shape)}")


class Tokenizer:
    """Users' text is always plain text: `<image>` in a question is not the token of that name."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids

    def markup(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=False).input_ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True).strip()


class Pixels:
    """Turns framed RGB bytes into a model's input, [image, channel, height, width]."""

    def __init__(self, framing: Framing) -> None:
        self.size = framing.size
        self._mean, self._std = (torch.tensor(v)[:, None, None] for v in (framing.mean, framing.std))

    def __call__(self, images: Sequence[bytes], like: Tensor) -> Tensor:
        pixels = send(torch.frombuffer(bytearray().join(images), dtype=torch.uint8), like.device)
        pixels = pixels.view(-1, self.size, self.size, 3).permute(0, 3, 1, 2).contiguous() / 255
        return ((pixels - send(self._mean, like.device)) / send(self._std, like.device)).to(like.dtype)
