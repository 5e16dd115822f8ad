"""A tiny model on S3 and three nodes, through random kills and an outage. The results must equal an unbroken run's."""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
import typer

from revise_vqatd.data import storage
from revise_vqatd.data.runs import Run
from tests.support import tiny
from tests.support.cluster import local_cluster
from tests.support.command import family, start, wait_until
from tests.support.files import questions, write_lines
from tests.support.s3 import serve_s3

OUTAGE_SECONDS = 20


def stored(run):
    tables = (table for _, table in Run(run).tables(["id", "answer", "explanation", "confidence", "error"]))
    return pa.concat_tables(tables).sort_by("id")


def break_it(words, run, faults, cluster, server, draw):
    """Each fault strikes at a random moment after the next file is written. Returns those that struck in time."""
    struck, driver, victims = Counter(), None, set()

    def actors():
        return sorted(set(family(cluster.owner, "MapBatches(Explain)")) - victims, key=lambda actor: actor.pid)

    for fault in faults:
        driver = driver or start(*words, "--output", run, env=cluster.environment, stderr=None)
        files = set(Run(run).files())
        while driver.poll() is None and files.issuperset(Run(run).files()):
            time.sleep(0.5)
        time.sleep(draw.uniform(0, 2))
        if driver.poll() is not None:
            break
        if fault == "driver":
            victims.update(actors())
            driver.kill()
            driver = None
        elif fault == "actor":
            victims.add(victim := draw.choice(wait_until(actors)))
            victim.kill()
        elif fault == "node":
            cluster.kill_node()
            cluster.add_node()
        else:
            server.down = True
            time.sleep(OUTAGE_SECONDS)
            server.down = False
        struck[fault] += 1
        print(f"Struck the {fault}, with {len(Run(run).files())} files written", file=sys.stderr)
    driver = driver or start(*words, "--output", run, env=cluster.environment, stderr=None)
    if driver.wait():
        sys.exit("the job gave up")
    return struck


def main(rows: int = 16_000, kills: int = 20, seed: int = 0):
    draw = random.Random(seed)
    faults = [draw.choice(["driver", "actor", "node"]) for _ in range(kills)]
    faults.insert(kills // 2, "store")
    with tempfile.TemporaryDirectory() as folder, serve_s3() as server, local_cluster(workers=2) as cluster:
        bucket = server.new_bucket()
        write_lines(Path(folder, "rows.jsonl"), questions(folder, rows, per_image=1))
        tiny.smolvlm(Path(folder, "model"), terse=True)
        storage.copy_tree(folder, bucket)
        words = ["annotate", f"{bucket}/rows.jsonl", "--model", f"{bucket}/model", "--address", cluster.address]
        words += ["--max-steps", "1"]
        break_it(words, f"{bucket}/unbroken", [], cluster, server, draw)
        struck = break_it(words, f"{bucket}/broken", faults, cluster, server, draw)
        expected, found = stored(f"{bucket}/unbroken"), stored(f"{bucket}/broken")
    same = found.equals(expected) and len(found) == found["error"].null_count == rows
    print(f"Faults: {dict(struck)}. {len(found):,} rows, {'equal to' if same else 'UNLIKE'} the unbroken run's.")
    sys.exit(not same or struck.total() < len(faults))


if __name__ == "__main__":
    typer.run(main)
