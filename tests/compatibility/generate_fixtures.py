"""Writes `0.2.0/*.tar.xz`: the runs, models and checkpoints that release 0.2.0 stored, with its results.

It runs against that release's source and test helpers, not today's:

    git worktree add ../release 6b7e2bb
    script=$PWD/tests/compatibility/generate_fixtures.py
    cd ../release && PYTHONPATH=. python $script

The stored files hold absolute paths and size-mtime versions. So they are written under `ROOT`, where the tests extract
them, and every file has the same integer mtime, which tar keeps exactly.
"""

import json
import os
import shutil
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import command, files, swatches, tiny

ROOT = Path("/tmp/revise-vqatd-0.2.0")
ARCHIVE_DIRECTORY = Path(__file__).with_name("0.2.0")
ARCHIVE_PREFIXES = {
    "vqatd-checkpoint": ("checkpoints/vqatd/training/stages/2/",),
    "vqatd-models": ("checkpoints/vqatd/", "models/vqatd/"),
    "vqatd-inputs": ("swatches/", "unseen/"),
    "revise-and-runs": ("",),
}
"""A file goes into the first archive that has a prefix of its path. The split only keeps each archive small."""
MTIME = 1_700_000_000
PARTIAL_ROW_COUNT = 64
REVISE_RECIPE = {"epochs": 6, "batch_size": 5, "learning_rate": 2e-4, "second_looks": 0.5, "precision": "fp32"}
WITH_SMALL_BLOCKS = """
from revise_vqatd.cli.main import main
from revise_vqatd.revise import folder

folder._count_parameters = lambda config: 1_000_000_000
main()
"""
"""The command, with a real model's blocks of 4 images. A tiny model's hold 128, so a small run would be one block."""


def reset_mtimes():
    for path in ROOT.rglob("*"):
        os.utime(path, (MTIME, MTIME))


def drop_every_third_id(rows):
    """Those rows get derived ids."""
    return [row | {"id": None} if index % 3 == 0 else row for index, row in enumerate(rows)]


def write_inputs():
    tiny.smolvlm(ROOT / "smolvlm")
    rows = [row | {"source": "generated"} for row in files.questions(ROOT / "table", 10)]
    rows += [rows[0] | {"id": "text-only", "image": None}, rows[0] | {"id": "missing-image", "image": "missing.png"}]
    files.write_lines(ROOT / "table/rows.jsonl", rows)

    (ROOT / "images").mkdir()
    for seed in range(4):
        files.picture(seed).save(ROOT / f"images/{seed}.png")

    rows = files.questions(ROOT / "mixed-ids", PARTIAL_ROW_COUNT)
    files.write_lines(ROOT / "mixed-ids/rows.jsonl", drop_every_third_id(rows))
    for row in rows:
        del row["id"]
        row["image"] = {"bytes": (ROOT / "mixed-ids" / row["image"]).read_bytes(), "path": row["image"]}
    (ROOT / "embedded").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), ROOT / "embedded/rows.parquet")

    files.write_lines(ROOT / "labelled/rows.jsonl", drop_every_third_id(files.questions(ROOT / "labelled", 21)))
    (ROOT / "revise.yaml").write_text(json.dumps(REVISE_RECIPE | {"checkpoint_seconds": 0}))

    (ROOT / "swatches").mkdir()
    recipe = swatches.training(ROOT / "swatches").recipe.model_dump(exclude_unset=True)
    (ROOT / "vqatd.yaml").write_text(json.dumps(recipe | {"checkpoint_seconds": 0}))
    files.write_lines(ROOT / "unseen/rows.jsonl", swatches.rows(ROOT / "unseen", range(100, 106)))
    reset_mtimes()


def run_until_killed(arguments, should_kill):
    """Sends SIGKILL to the command and all of its descendants as soon as `should_kill()` is true."""
    driver = psutil.Popen([sys.executable, "-c", WITH_SMALL_BLOCKS, *map(str, arguments)])
    while not should_kill():
        assert driver.poll() is None
        time.sleep(0.005)
    processes = [*driver.children(recursive=True), driver]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=10)


def write_model_and_checkpoint(kind, arguments, progress_file, kill_step):
    """`models/KIND` is the unbroken training, and `checkpoints/KIND` the same one, killed."""
    arguments = ["train", kind, *arguments, "--recipe", ROOT / f"{kind}.yaml", "--workers", 1]
    command.run(*arguments, "--output", ROOT / "models" / kind)
    output_directory = ROOT / "checkpoints" / kind
    progress = output_directory / progress_file
    run_until_killed(
        [*arguments, "--output", output_directory],
        lambda: progress.exists() and json.loads(progress.read_text())["step"] >= kill_step,
    )
    record = json.loads(progress.read_text())
    assert record["step"] < record["steps"] - 1
    reset_mtimes()


def write_run(name, arguments, *, killed=False):
    """`expected/NAME.json` holds the rows of the unbroken run."""
    output_directory = ROOT / "runs" / name
    arguments = ["annotate", *arguments, "--precision", "fp32", "--workers", 1, "--output", output_directory]
    command.run(*arguments)
    (ROOT / "expected").mkdir(exist_ok=True)
    (ROOT / f"expected/{name}.json").write_text(json.dumps(files.results(output_directory)))
    if killed:
        shutil.rmtree(output_directory)
        run_until_killed(arguments, lambda: len(list(output_directory.glob("results/[!.]*.parquet"))) >= 2)
        assert "counts" not in json.loads((output_directory / "run.json").read_text())
        assert 0 < len(files.results(output_directory)) < PARTIAL_ROW_COUNT


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=MTIME, deep=False)


def write_archives():
    ARCHIVE_DIRECTORY.mkdir(exist_ok=True)
    remaining_paths = {str(path.relative_to(ROOT)) for path in ROOT.rglob("*") if path.is_file()}
    for name, prefixes in ARCHIVE_PREFIXES.items():
        paths = {path for path in remaining_paths if path.startswith(prefixes)}
        remaining_paths -= paths
        with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
            for path in sorted(paths):
                archive.add(ROOT / path, path, filter=remove_owner)


def main():
    ROOT.mkdir()
    write_inputs()
    base = ["--model", ROOT / "smolvlm"]
    write_model_and_checkpoint("revise", [ROOT / "labelled/rows.jsonl", *base], "training/progress.json", 7)
    write_model_and_checkpoint("vqatd", [ROOT / "swatches/rows.jsonl"], "training/stages/2/training/progress.json", 170)
    write_run("finished", [ROOT / "table/rows.jsonl", *base])
    write_run("finished-revise", [ROOT / "images", "--question", "What is it?", "--model", ROOT / "models/revise"])
    write_run("finished-vqatd", [ROOT / "unseen/rows.jsonl", "--model", ROOT / "models/vqatd"])
    write_run("partial", [ROOT / "mixed-ids/rows.jsonl", *base], killed=True)
    write_run("partial-embedded", [ROOT / "embedded/rows.parquet", *base], killed=True)
    write_archives()
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
