"""Compares every trained weight with a reference."""

import safetensors.torch
import torch

from revise_vqatd.data import hub, storage

TOLERANCE = 1e-5
"""For fp32 sums in another order. One wrong step moves a weight by about the learning rate, which is 2e-4 or more."""
KEY_BIAS_TOLERANCE = 5e-3
"""Softmax ignores the bias of attention keys, so its gradient is only rounding error, which Adam scales up to steps."""


def build_tolerances(name, tensor):
    tolerances = torch.full_like(tensor, TOLERANCE)
    if name.endswith(("k_proj.bias", "key.bias")):
        tolerances[:] = KEY_BIAS_TOLERANCE
    elif name.endswith("qkv.bias"):
        tolerances.view(3, -1)[1] = KEY_BIAS_TOLERANCE
    return tolerances


def assert_same_weights(output_directory, expected):
    actual = safetensors.torch.load(storage.read_bytes(f"{output_directory}/{hub.TRAINED}"))
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        differences = (tensor - expected[name]).abs()
        assert (differences <= build_tolerances(name, tensor)).all(), f"{name} differs by {differences.max():.1e}"
