"""A learner under DeepSpeed: one step at a time, with a state that does not depend on the number of workers."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from revise_vqatd.interfaces import Learner
from revise_vqatd.pipelines.training.plan import Plan
from revise_vqatd.records import Example, Question

MOMENTS = ("exp_avg", "exp_avg_sq")
FILLER = Example(Question("?"), "-", "-", ())
"""Runs with no weight where a worker has no example, since every worker must make every call."""


class Stepper:
    """Every method is collective: all workers call it together."""

    def __init__(self, learner: Learner, plan: Plan) -> None:
        self.recipe, self.workers = plan.recipe, dist.get_world_size()
        share = math.ceil(self.recipe.batch_size / self.workers)
        self.parts = math.ceil(share / self.recipe.micro_batch_size)
        self.trained = {name: tensor for name, tensor in learner.named_parameters() if tensor.requires_grad}
        exact = {name: tensor.detach().to(torch.float32, copy=True) for name, tensor in self.trained.items()}
        self._shapes = {name: tensor.shape for name, tensor in exact.items()}
        paces, by_pace = learner.paces(), defaultdict(list)
        for name, tensor in self.trained.items():
            by_pace[paces.get(name, 1.0)].append(tensor)
        self.optimizer = torch.optim.AdamW(
            [{"params": tensors, "pace": pace} for pace, tensors in by_pace.items()],
            betas=(self.recipe.betas[0], self.recipe.betas[1]),
            weight_decay=self.recipe.weight_decay,
            fused=True,
        )
        self._deepspeed = _import_deepspeed(plan.pool.gpu)
        self.engine, *_ = self._deepspeed.initialize(
            model=learner,
            optimizer=self.optimizer,
            config={
                "train_micro_batch_size_per_gpu": math.ceil(share / self.parts),
                "gradient_accumulation_steps": self.parts,
                "gradient_clipping": self.recipe.max_gradient_norm,
                "bf16": {"enabled": plan.precision == "bf16"},
                "zero_optimization": {"stage": self.recipe.zero_stage, "reduce_bucket_size": _bucket(exact)},
            },
        )
        for name, tensor in self.trained.items():  # bf16 has rounded the copy that updates are added to.
            self._deepspeed.utils.safe_set_full_fp32_param(tensor, exact[name].to(self.engine.device))

    def learn(self, examples: Sequence[Example], batch_size: int, rate: float) -> float:
        """One step on this worker's `examples`, out of `batch_size`. Returns its part of the batch's mean loss."""
        self.engine.train()
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["pace"]
        total = 0.0
        for loss in self._losses(examples):
            # DeepSpeed takes the mean over workers and parts, which may differ in size.
            self.engine.backward(loss * self.workers * self.parts / batch_size)
            self.engine.step()
            total += loss.item() / batch_size
        if self.engine.global_steps == 1 and self.recipe.zero_stage < 3:
            self.engine.optimizer._relink_hp_params_optimizer_state()  # It finds the moments of only the first group.
        return total if math.isfinite(self.engine.get_global_grad_norm()) else math.nan

    @torch.no_grad()
    def measure(self, examples: Sequence[Example]) -> float:
        """The sum of the losses."""
        self.engine.eval()
        return sum(loss.item() for loss in self._losses(examples))

    def add_up(self, *numbers: float) -> list[float]:
        """Each number, summed over the workers."""
        dist.all_reduce(sums := torch.tensor(numbers, dtype=torch.float32, device=self.engine.device))
        return sums.tolist()

    def state(self) -> dict[str, Tensor]:
        """The trained tensors and their moments, whole and in fp32. Only the first worker gets them."""
        utils = self._deepspeed.utils
        state: dict[str, Tensor] = {}
        for name, tensor in self.trained.items():
            parts = {f"{moment}/{name}": utils.safe_get_full_optimizer_state(tensor, moment) for moment in MOMENTS}
            parts[f"weight/{name}"] = utils.safe_get_full_fp32_param(tensor)
            if dist.get_rank() == 0:
                state |= {key: part.detach().to("cpu", copy=True) for key, part in parts.items()}
        return state

    def get_state_shapes(self) -> dict[str, Sequence[int]]:
        """The shape of each tensor of a `state`."""
        return {f"{kind}/{name}": shape for name, shape in self._shapes.items() for kind in ("weight", *MOMENTS)}

    def restore(self, file: Any, step: int) -> None:
        """From an open safetensors file of a `state`."""
        utils, device = self._deepspeed.utils, self.engine.device
        for name, tensor in self.trained.items():
            utils.safe_set_full_fp32_param(tensor, file.get_tensor(f"weight/{name}").to(device))
        self.learn([], 1, rate=0)  # Copies the weights into the module, and makes room for the moments.
        for name, tensor in self.trained.items():
            for moment in MOMENTS:
                utils.safe_set_full_optimizer_state(tensor, file.get_tensor(f"{moment}/{name}").to(device), moment)
        for state in self.optimizer.state.values():
            state["step"].fill_(step)

    def _losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        """Examples of like length go together, so that little is padding."""
        ranked = sorted(examples, key=lambda e: (len(e.views), len(e.question.all_text) + len(e.explanation)))
        size = math.ceil(len(ranked) / self.parts)
        for part in (ranked[size * number : size * (number + 1)] for number in range(self.parts)):
            yield self.engine(part or [FILLER])[: len(part)].sum()


def _bucket(tensors: dict[str, Tensor]) -> int:
    """DeepSpeed's default of 2 GB is allocated on every step, however little is trained."""
    return min(sum(tensor.numel() for tensor in tensors.values()) + 1024, 100_000_000)


def _import_deepspeed(gpu: bool) -> Any:
    os.environ["DS_ACCELERATOR"] = "cuda" if gpu else "cpu"
    import deepspeed

    # On CPUs it would spend 40 seconds compiling an all-reduce that saves nothing here.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
