"""python -m benchmarks.gpu"""

import gc
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import transformers
import typer

from benchmarks.gpu import replay, weights, workload
from benchmarks.peers.batches import Recorded
from benchmarks.peers.blip2 import Blip2Loop
from benchmarks.peers.recursion import Recursion
from revise_vqatd import models
from revise_vqatd.decoding import t5
from revise_vqatd.decoding.precision import best_device, dtype_of
from revise_vqatd.records import Settings
from revise_vqatd.revise.folder import PAPER_BEAMS

BUILD = {"blip2": weights.blip2, "smolvlm": weights.smolvlm, "vqatd": weights.vqatd}
CHECKED_ROWS = 8
TOLERANCE = {"fp32": 0.002, "bf16": 0.25}
"""In nats, for the worst token. A token that is scored in the wrong context is off by 2 or more."""


def rate(run, rows, warm_up):
    """Questions a second. The first rows, which record graphs and pick kernels, are not timed."""
    run([replace(row, steps=[]) for row in rows[:warm_up]])
    fresh, began = [replace(row, steps=[]) for row in rows[warm_up:]], time.perf_counter()
    run(fresh)
    return len(fresh) / (time.perf_counter() - began)


def first_texts(engine, rows):
    """The prompt and hypothesis of each row's first text, from a batch in which the rows end at different times."""
    rows = [replace(row, script=[Recorded(0, 6 + n, 6 + n)] * 2) for n, row in enumerate(rows)]
    return [question.written[0] for question in replay.answer(engine, rows, keep=True)]


@torch.inference_mode()
def as_in_training(reasoner, row, prompt, tokens):
    """VQA-TD has no transformers loop. Its plain path reads a whole step at once, with no cache and no graph."""
    model, language = reasoner._model, reasoner._model.language
    [fused] = model.fuse([reasoner.tokens.prompt(row.question)], reasoner._detr([row.picture.pixels]), [True])
    inputs, steering = model._embed([*prompt.tokens, *tokens[:-1]]), prompt.steering.expand(len(tokens), -1, -1)
    hidden = t5.decode(language.decoder, inputs, [len(tokens)], fused.states, [len(fused.states)], steering)
    return language.lm_head(hidden).float().log_softmax(1)[range(len(tokens)), list(tokens)].tolist()


def run(name, folder, count, batch, precision):
    """Prints the figures of one model, and returns whether its fast path agrees with the plain one."""
    reference = models.find(folder)
    settings = Settings(precision=precision, beams=PAPER_BEAMS if name == "blip2" else 1)
    rows = workload.rows(reference.kind, count + (warm_up := count // 4), reference.framing)
    checked, peers = rows[:CHECKED_ROWS], {}
    with replay.replaying(reference, settings) as engine:
        fast = first_texts(engine, checked)
        ours, places = rate(lambda some: replay.answer(engine, some), rows, warm_up), engine.places
        if name == "vqatd":
            pairs = zip(checked, fast, strict=True)
            plain = [as_in_training(engine.model.model, row, prompt, best.tokens) for row, (prompt, best) in pairs]
    fast, engine = [(best.tokens, best.scores) for _, best in fast], None
    gc.collect(), torch.cuda.empty_cache()
    if name != "vqatd":
        loop = (Blip2Loop if name == "blip2" else Recursion)(reference.fetch(False), dtype_of(precision), batch)
        plain = [loop.log_probabilities(row, tokens) for row, (tokens, _) in zip(checked, fast, strict=True)]
        peers["a careful transformers loop"] = rate(loop, rows, warm_up)
        if name == "blip2":
            peers["the paper's five whole passes"] = rate(loop.as_published, rows[: 4 * batch], 0)
    error = np.abs(np.concatenate([scores for _, scores in fast]) - np.concatenate(plain)).max()
    agrees = bool(error < TOLERANCE[precision])
    print(f"{name}: {ours:.2f} questions a second, {places} at once; {1e6 / ours / 3600:.2f} hours a million")
    print(f"  {'agrees' if agrees else 'DISAGREES'} with the plain path: log-probabilities differ by up to {error:.2g}")
    for peer, theirs in peers.items():
        print(f"  {ours / theirs:.1f}× {peer}, at {theirs:.2f} a second", flush=True)
    return agrees


def main(
    model: Annotated[list[str], typer.Option(help="May be repeated.")] = tuple(BUILD),
    rows: int = 2048,
    batch: Annotated[int, typer.Option(help="Of the transformers loops.")] = 128,
    precision: Annotated[str, typer.Option(help="bf16 or fp32.")] = "bf16",
    small: Annotated[bool, typer.Option("--small", help="Tiny models, to try the command.")] = False,
):
    transformers.logging.set_verbosity_error()
    device, agreed = best_device(), []
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU: these figures are a CPU's.")
    for name in model:
        with tempfile.TemporaryDirectory() as folder:
            BUILD[name](Path(folder), small)
            agreed.append(run(name, folder, rows, batch, precision))
    sys.exit(not all(agreed))


if __name__ == "__main__":
    typer.run(main)
