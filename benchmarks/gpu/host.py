"""How many questions a second one core's Python could put through a GPU. It needs none.

Tiny models run the recorded workload in a GPU's batches and padded shapes, and replaying a graph does nothing. Their
prompts and heads are still computed, so the true bound is somewhat higher.
"""

import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import transformers

from benchmarks.gpu import replay, weights, workload
from benchmarks.gpu.__main__ import rate
from revise_vqatd import models
from revise_vqatd.decoding import lanes
from revise_vqatd.decoding.decoder import GPU_TOKENS, Decoder
from revise_vqatd.records import Settings
from revise_vqatd.revise.folder import PAPER_BEAMS

ROWS, WARM_UP = 1024, 256


def reserve_as_on_a_gpu(decoder, tokens, _on_cpu, on_gpu):
    decoder.use_graphs(lambda run: partial(lambda output: output, run()))
    decoder.budget = decoder._eager.budget = decoder._replayed.budget = GPU_TOKENS
    return decoder.cache.reserve(tokens, on_gpu, 1 << 30)


def main():
    transformers.logging.set_verbosity_error()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Decoder, "reserve", reserve_as_on_a_gpu),
        lanes.threads(1),
    ):
        weights.blip2(Path(folder), small=True)
        reference = models.find(folder)
        rows = workload.rows("revise", WARM_UP + ROWS, reference.framing)
        with replay.replaying(reference, Settings(precision="fp32", beams=PAPER_BEAMS)) as engine:
            print(f"BLIP-2, five beams: {rate(partial(replay.answer, engine), rows, WARM_UP):.0f} questions a second")


if __name__ == "__main__":
    main()
