"""Learners that fail inside a real training worker."""

import torch

from revise_vqatd.revise.learners import SmolVLMLearner


class TypeErrorLearner(SmolVLMLearner):
    def forward(self, examples):
        raise TypeError("unsupported operand")


class OutOfMemoryLearner(SmolVLMLearner):
    def forward(self, examples):
        def fail_in_backward(_gradient):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

        losses = super().forward(examples)
        losses.register_hook(fail_in_backward)
        return losses
