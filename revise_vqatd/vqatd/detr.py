"""The VisionEncoder of Eq. 12: DETR's ResNet and transformer encoder, which give one feature for each 32 pixels."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from transformers import DetrConfig, DetrModel, ResNetConfig

from revise_vqatd.decoding.loading import Pixels
from revise_vqatd.errors import UserError
from revise_vqatd.records import Framing

_RENAMES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"^model\.|conv_encoder\.", ""),
    (r"out_proj", "o_proj"),
    (r"(?<=\d)\.fc(\d)", r".mlp.fc\1"),
    (r"model\.(conv|bn)1", r"model.embedder.embedder.\1"),
    (r"layer(\d)\.", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers."),
    (r"(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{found[1]}"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.bn"),
    (r"\.conv\.", ".convolution."),
    (r"\.bn\.", ".normalization."),
]
"""DETR's checkpoints name their ResNet as timm does. transformers has the same network, and needs no torchvision."""
_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


def config_of(folder: Path) -> DetrConfig:
    stored = json.loads((folder / "config.json").read_bytes())
    resnet = stored.get("backbone_config") or {}
    if resnet.get("model_type") != "resnet":
        depths = _DEPTHS.get(resnet.get("backbone") or stored.get("backbone"))
        if not depths or stored.get("dilation"):
            raise UserError(f"the DETR at {folder} must have a ResNet-50 or ResNet-101, without dilation")
        resnet = {"depths": depths}
    return DetrConfig(**stored | {"backbone": None, "backbone_config": ResNetConfig(**resnet)})


class Detr(nn.Module):
    """Always frozen. Its object decoder is left out: it knows only COCO's objects, and has no map to show."""

    def __init__(self, model: DetrModel, framing: Framing) -> None:
        super().__init__()
        self.backbone, self.input_projection, self.encoder = model.backbone, model.input_projection, model.encoder
        self._positions, self._pixels = model.position_embedding, Pixels(framing)

    @classmethod
    def load(cls, folder: Path, framing: Framing) -> Detr:
        with torch.device("meta"):
            empty = DetrModel(config_of(folder))
        detr = cls(empty, framing)
        try:
            tensors = {_rename(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot load DETR's safetensors weights: {error}") from error
        if missing := detr.load_state_dict(tensors, strict=False, assign=True).missing_keys:
            raise UserError(f"the DETR at {folder} lacks {len(missing)} tensors, such as {missing[0]}")
        for layer in list(detr.backbone.modules()):
            if hasattr(layer, "normalization"):
                _fold(layer)
        return detr.to(memory_format=torch.channels_last).requires_grad_(False).eval()

    def forward(self, pictures: Sequence[bytes]) -> Tensor:
        """[picture, patch, width], row by row."""
        pixels = self._pixels(pictures, self.input_projection.weight).contiguous(memory_format=torch.channels_last)
        grid = self.input_projection(self.backbone.model(pixels).feature_maps[-1])
        positions = self._positions(grid.shape, grid.device, grid.dtype).flatten(2).mT
        return self.encoder(grid.flatten(2).mT, spatial_position_embeddings=positions).last_hidden_state


def _fold(layer: Any) -> None:
    """A frozen batch norm becomes part of the convolution before it."""
    convolution, norm, layer.normalization = layer.convolution, layer.normalization, nn.Identity()
    statistics = (norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias)
    convolution.weight, convolution.bias = fuse_conv_bn_weights(convolution.weight, None, *statistics)


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
