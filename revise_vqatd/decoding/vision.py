"""A faster vision tower. On a CPU: int8 layers, and attention in bf16 where the CPU has it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from revise_vqatd.decoding.int8 import quantise
from revise_vqatd.decoding.precision import has_fast_bf16


def straighten_patches(vision: PreTrainedModel) -> None:
    """They come transposed, and every layer norm and residual sum would inherit that."""
    vision.get_submodule("embeddings").register_forward_hook(lambda _module, _inputs, patches: patches.contiguous())


def quantise_vision(vision: PreTrainedModel, converted: dict[str, Tensor]) -> None:
    quantise(vision, converted)
    for name, module in list(vision.named_modules()):
        if type(module).__name__ == "GELUTanh":  # oneDNN's exact one is faster, and within 0.0005 of it.
            vision.set_submodule(name, nn.GELU())
    straighten_patches(vision)
    vision.float()
    if has_fast_bf16(torch.device("cpu")):
        vision.set_attn_implementation("cpu_bf16")


def _bf16_attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Unmasked attention in bf16, two heads at a time: three times as fast as torch's fused CPU kernel."""
    heads = [(states.flatten(0, 1).bfloat16().split(2)) for states in (query * scaling, key, value)]
    output = torch.cat([(q @ k.mT).to_mkldnn().softmax(-1).to_dense() @ v for q, k, v in zip(*heads, strict=True)])
    return output.unflatten(0, query.shape[:2]).transpose(1, 2).contiguous().to(query.dtype), None


AttentionInterface.register("cpu_bf16", _bf16_attention)
