"""Training as a bare PyTorch loop: no Ray, no DeepSpeed, and every example held in memory."""

import time

import torch

from revise_vqatd import models
from revise_vqatd.data.inputs import read_input
from revise_vqatd.pipelines.training import lessons
from revise_vqatd.pipelines.training.image_check import check_images
from revise_vqatd.pipelines.training.plan import Plan
from revise_vqatd.records import Example, Question


def order(count, recipe, epoch):
    return [[row for row in step if row != lessons.PADDING] for step in lessons.order(count, recipe, epoch, 0, 1)]


def train(model, source, recipe, seconds=None):
    """Returns the trained tensors. Appends the time of all the steps to `seconds`."""
    plan = Plan(models.find(model), recipe, "", None, recipe.precision, recipe.precision)
    learner = plan.model.learner(recipe.paper, plan.tuning).train()
    trained = {name: tensor for name, tensor in learner.named_parameters() if tensor.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), weight_decay=recipe.weight_decay, fused=True)
    table = check_images(lessons.from_input(read_input(source), source.path), source.path)
    examples = [
        Example(Question.from_row(row), row["answer"], row["explanations"][0], tuple(plan.pixels(row, plan.boxes(row))))
        for row in lessons.assign_row_keys(table, recipe.seed).to_pylist()
    ]
    steps = [step for epoch in range(recipe.epochs) for step in order(len(examples), recipe, epoch)]
    began = time.perf_counter()
    for number, rows in enumerate(steps):
        optimizer.param_groups[0]["lr"] = recipe.rate_at(number, len(steps))
        optimizer.zero_grad()
        learner([examples[row] for row in rows]).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), recipe.max_gradient_norm)
        optimizer.step()
    if seconds is not None:
        seconds.append(time.perf_counter() - began)
    return {name: tensor.detach() for name, tensor in trained.items()}
