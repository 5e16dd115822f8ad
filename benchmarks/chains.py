"""What VQA-TD's latents carry, what its prompts add, and what solver steps buy.

python -m benchmarks.chains latents MODEL val.jsonl
python -m benchmarks.chains prompts MODEL mixed.jsonl
python -m benchmarks.chains steps MODEL val.jsonl
"""

import asyncio
import random
import time
from dataclasses import replace
from functools import cache

import torch
import typer

from revise_vqatd import models
from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.pictures import prepare
from revise_vqatd.data.source import Source
from revise_vqatd.decoding.memory import keep_freed_memory
from revise_vqatd.metrics.summary import evaluate
from revise_vqatd.records import Question, Settings

app = typer.Typer()
STEP_COUNTS = (1, 2, 5, 50)
TIMED_ROWS = 20


class Bench:
    """One model on one input. Each picture is encoded once, for all the variants."""

    def __init__(self, model: str, path: str, precision: str = "auto") -> None:
        torch.set_grad_enabled(False)
        self.reference = models.find(model)
        self.rows = read_input(Source(path)).to_pylist()
        self.chains = models.load_explainer(self.reference, Settings(precision=precision))
        self.reasoner, self.usual = self.chains.model, self.chains.model.sampling
        self.scene = cache(lambda image: asyncio.run(self.chains.see(self.picture(image))))
        keep_freed_memory()
        asyncio.run(self.chains.warm_up())

    def picture(self, image: str | None):
        return prepare(read_image(image), self.reference.framing) if image else None

    def answer(self, rows: list[dict] | None = None, **sampling) -> list[dict]:
        rows, self.reasoner.sampling = rows or self.rows, replace(self.usual, **sampling)
        scenes = [self.scene(row["image"]) for row in rows]

        async def one(row, scene, places):
            async with places:
                result = await self.chains.explain(scene, Question.from_row(row), lambda _: None)
            return row | result.as_row()

        async def every():
            places = asyncio.Semaphore(self.chains.places)
            return await asyncio.gather(*(one(row, scene, places) for row, scene in zip(rows, scenes, strict=True)))

        return asyncio.run(every())

    def given(self, rows: list[dict], sources: list[dict]) -> list[dict]:
        """Answers each row from the true latents of its source's gold chain, in place of sampled ones."""
        reasoner, chains, begin = self.reasoner, {}, self.reasoner.begin
        waiting = iter(sources)

        async def begin_with_chain(scene, question):
            source = next(waiting)
            fused, context = await begin(scene, question)
            chains[id(fused)] = fused, reasoner.tokens.chain(source["explanations"][0], source["answers"][0])
            return fused, context

        def look_up(fused, earlier, _):
            steps = chains[id(fused)][1]
            return reasoner.encode(steps[min(len(earlier), len(steps) - 1)])

        reasoner.begin, reasoner.draw = begin_with_chain, look_up
        try:
            return self.answer(rows)
        finally:
            del reasoner.begin, reasoner.draw


def show(name: str, rows: list[dict], more: str = "") -> None:
    scores = evaluate(rows, protocol="scienceqa")
    text = ", ".join(f"{key} {scores['unfiltered'][key]:.1f}" for key in ("bleu1", "bleu4", "rouge_l"))
    print(f"{name}: {len(rows)} rows, accuracy {scores['accuracy']:.1f}, {text}{more}", flush=True)


@app.command()
def latents(model: str, path: str) -> None:
    bench = Bench(model, path)
    solved = [row for row in bench.rows if row["explanations"]]
    order = random.Random(0).sample(solved, len(solved))
    show("true latents", bench.given(solved, solved))
    show("another question's", bench.given(order, order[1:] + order[:1]))
    for name, sampler in (("sampled", "dpm"), ("no diffusion", "none")):
        answered = bench.answer(sampler=sampler)
        show(name, [row for row in answered if row["explanations"]])
        show(f"{name}, with the rows that have no solution", answered)


@app.command()
def prompts(model: str, path: str) -> None:
    """Tables 3 and 4."""
    bench = Bench(model, path)
    for name, without in {"both": (), "image": ("hint",), "text": ("image",), "none": ("hint", "image")}.items():
        show(name, bench.answer([row | dict.fromkeys(without) for row in bench.rows]))


@app.command()
def steps(model: str, path: str, counts: list[int] = STEP_COUNTS, quality: bool = True) -> None:
    """The time is for one question at a time, with its picture read and encoded."""
    bench = Bench(model, path)
    for count in counts:
        answered = bench.answer(None if quality else bench.rows[:2], steps=count)
        began = time.perf_counter()
        for row in bench.rows[:TIMED_ROWS]:
            scene = asyncio.run(bench.chains.see(bench.picture(row["image"])))
            asyncio.run(bench.chains.explain(scene, Question.from_row(row), lambda _: None))
        show(f"{count} steps", answered, f", {(time.perf_counter() - began) / TIMED_ROWS:.3f} s a question")


if __name__ == "__main__":
    app()
