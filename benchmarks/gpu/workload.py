"""The lengths and passes of real runs, without their words or pictures.

python -m benchmarks.gpu.workload REVISE_RUN VQATD_RUN     records them anew
"""

import json
import random
from itertools import cycle, islice
from pathlib import Path

import typer

from benchmarks.peers.batches import Recorded, Row
from revise_vqatd import Question, models
from revise_vqatd.data.pictures import prepare
from revise_vqatd.data.runs import Run
from revise_vqatd.decoding.loading import Tokenizer
from revise_vqatd.metrics.answers import normalise
from revise_vqatd.revise.backbone import question_text
from revise_vqatd.revise.chat import LEAD_IN
from tests.support.files import encode, picture, results

FILE = Path(__file__).with_name("workload.json")
ROWS = 128
PHOTO_SIZE = (640, 480)


def rows(kind, count, framing):
    """One question for each picture. The recorded rows are repeated as needed, with other words and pictures."""
    made = []
    for seed, (length, script) in enumerate(islice(cycle(json.loads(FILE.read_text())[kind]), count)):
        words = " ".join(f"w{word}" for word in random.Random(seed).choices(range(500), k=length))
        photo = prepare(encode(picture(seed, PHOTO_SIZE), "JPEG"), framing)
        made.append(Row(photo, Question(words), [Recorded(*own) for own in script]))
    return made


def _lengths(run, keep):
    tokenizer = Tokenizer(models.find(Run(run).record()["model"]).fetch(paper=False).base)
    kept = [row for _, row in sorted(results(run).items()) if keep(row)]
    for row in random.Random(0).sample(kept, min(ROWS, len(kept))):
        answers = [normalise(step["answer"]) for step in row["steps"]]
        script = [
            [answers.index(answer), *(len(tokenizer(text)) + 1 for text in texts)]
            for answer, step in zip(answers, row["steps"], strict=True)
            for texts in [(f" {step['answer']}.", step["explanation"].removeprefix(LEAD_IN))]
        ]
        yield len(tokenizer(question_text(Question.from_row(row)))), script


def record(revise_run: str, vqatd_run: str):
    """Of ReVisE's run, only the open questions. Each length counts the token that ends its text."""
    recorded = {"revise": _lengths(revise_run, lambda row: not row["choices"]), "vqatd": _lengths(vqatd_run, bool)}
    FILE.write_text(json.dumps({kind: list(own) for kind, own in recorded.items()}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    typer.run(record)
