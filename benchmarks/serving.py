"""The server on loopback: its speed beside `annotate` and the Python API, and how it scales and fails.

python -m benchmarks.serving speed QUESTIONS.jsonl
python -m benchmarks.serving faults
"""

import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import typer

import revise_vqatd
from benchmarks.measure import measure, rows_of
from revise_vqatd.records import DEFAULT_MODEL
from tests.support import tiny
from tests.support.command import family, wait_until
from tests.support.files import COLOURS, encode, picture, results
from tests.support.server import serving

app = typer.Typer()
CLIENTS = 8


def timed(call, *arguments):
    began = time.perf_counter()
    return call(*arguments), time.perf_counter() - began


def spread(seconds):
    return "p50 {:.0f} ms, p95 {:.0f} ms".format(*np.percentile(seconds, [50, 95]) * 1000)


@app.command()
def speed(questions: Path, model: str = DEFAULT_MODEL, limit: int = 64, alone: int = 20):
    """For one client, the server and the Python API take turns on each question, so that they meet the same machine."""
    rows = rows_of(questions)
    batch, single = rows[:limit], rows[limit:][:alone]
    with tempfile.TemporaryDirectory() as run:
        bulk = measure("annotate", questions, "--output", run, "--limit", limit, "--model", model)
        expected = results(run)
    with serving("--model", model) as server, revise_vqatd.load(model) as local:

        def post(row):
            return server.explain(Path(row["image"]).read_bytes(), row["question"], choices=row["choices"]).json()

        def call(row):
            return local.explain(row["image"], row["question"], row["choices"] or ())

        post(rows[-1]), call(rows[-1])
        with ThreadPoolExecutor(CLIENTS) as pool:
            replies, seconds = timed(lambda: list(pool.map(lambda row: timed(post, row), batch)))
        waits = np.array([(timed(post, row)[1], timed(call, row)[1]) for row in single])
    keys, rate = ("answer", "explanation", "confidence"), bulk.printed["questions_per_s"]
    same = sum(
        all(reply[k] == expected[row["id"]][k] for k in keys) for row, (reply, _) in zip(batch, replies, strict=True)
    )
    print(f"{CLIENTS} clients: {limit / seconds:.2f} a second, {limit / seconds / rate:.0%} of annotate's {rate:.2f}")
    print(f"  {spread([wait for _, wait in replies])}; {same} of {len(batch)} results are annotate's")
    print(f"One client: {spread(waits[:, 0])}\nPython API: {spread(waits[:, 1])}")
    print(f"Difference, question by question: {spread(waits[:, 0] - waits[:, 1])}")


@app.command()
def faults(requests: int = 2000):
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.smolvlm(folder, terse=True)
        asked = [(encode(picture(n % 97)), f"What is number {n}?", COLOURS) for n in range(requests)]
        with revise_vqatd.load(model) as local:
            expected = local.explain_batch((p, revise_vqatd.Question(q, tuple(c))) for p, q, c in asked)
        scaling = ["--min-replicas", 0, "--max-replicas", 2, "--idle-seconds", 5]
        with serving("--model", model, *scaling) as server, ThreadPoolExecutor(3 * CLIENTS) as pool:
            replicas, outcomes, longest = [server.metric("replicas")], Counter(), 0
            running = [pool.submit(timed, lambda p, q, c: server.explain(p, q, choices=c), *own) for own in asked]
            for number, (future, result) in enumerate(zip(running, expected, strict=True), 1):
                reply, seconds = future.result()
                longest = max(longest, seconds)
                if reply.ok:
                    right = [reply.json()[key] == getattr(result, key) for key in ("question", "answer", "confidence")]
                    outcomes["right" if all(right) else "WRONG"] += 1
                else:
                    outcomes[f"{reply.status_code}, Retry-After {reply.headers.get('Retry-After')}"] += 1
                if number % (requests // 10) == 0:
                    replicas.append(server.metric("replicas"))
                    print(f"{number} requests: {replicas[-1]:.0f} replicas; MB {_memory(server)}", flush=True)
                if number == requests // 2:
                    family(server.process, "ServeReplica:revise-vqatd:model-")[0].kill()
            wait_until(lambda: server.metric("replicas") == 0)
    print(
        f"Replicas {replicas[0]:.0f} → {max(replicas):.0f} → 0; {dict(outcomes)}; the longest wait was {longest:.0f} s"
    )


def _memory(server):
    sizes = {}
    for name in ("ProxyActor", "ingress", "model-"):
        with suppress(psutil.Error):
            sizes[name] = [process.memory_info().rss >> 20 for process in family(server.process, name)]
    return sizes


if __name__ == "__main__":
    app()
