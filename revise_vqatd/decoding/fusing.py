"""transformers spells some layers out in eight operations, where torch has the same function as one."""

from torch import nn


def fuse_activations(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "NewGELUActivation":
            model.set_submodule(name, nn.GELU("tanh"))


def fuse_norms(model: nn.Module) -> None:
    """Worth it on a GPU, which has a kernel for these."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ in {"T5LayerNorm", "LlamaRMSNorm"}:
            norm = nn.RMSNorm(len(weight := module.get_parameter("weight")), vars(module)["variance_epsilon"])
            norm.weight = weight
            model.set_submodule(name, norm)
