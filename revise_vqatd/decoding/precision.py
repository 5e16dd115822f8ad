"""Which device and number format a model runs in."""

import platform

import torch

from revise_vqatd.errors import UserError
from revise_vqatd.records import Precision


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def choose_precision(asked: Precision, device: torch.device, *, int8: bool) -> Precision:
    """Settles `auto`: bf16 on a GPU that has it, int8 on an x86 CPU if the model allows `int8`, or else fp32."""
    int8_runs = device.type == "cpu" and platform.machine().lower() in {"x86_64", "amd64"}
    if asked == "int8" and not (int8 and int8_runs):
        raise UserError("int8 needs an x86 CPU, a model that supports it, and no --paper; use --precision auto")
    if asked != "auto":
        return asked
    if device.type == "cuda" and has_fast_bf16(device):
        return "bf16"
    return "int8" if int8 and int8_runs else "fp32"


def dtype_of(precision: Precision) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" else torch.float32


def cast_parameters(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Unlike `Module.to`, leaves buffers as they are: rotary frequencies must stay in fp32, as in transformers."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
