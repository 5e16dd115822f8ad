"""Starts the embedded Ray repeatedly beside busy processes, and runs one task on it each time."""

import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

import typer

START_RAY = """
from revise_vqatd.pipelines.cluster import connect
with connect(None):
    import ray
    ray.get(ray.remote(lambda: None).remote())
"""


def main(busy_count: int = 16, start_count: int = 10):
    durations = []
    with ExitStack() as stack:
        for _ in range(busy_count):
            # Linux shares the CPU equally among sessions, so processes in one session would count as a single one.
            process = subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True)
            stack.enter_context(process)
            stack.callback(process.kill)
        for _ in range(start_count):
            start_time = time.perf_counter()
            if subprocess.run([sys.executable, "-c", START_RAY], check=False).returncode == 0:
                durations.append(time.perf_counter() - start_time)
    print(f"{len(durations)} of {start_count} starts succeeded beside {busy_count} busy processes")
    if durations:
        print(f"Median {median(durations):.0f} s, maximum {max(durations):.0f} s")


if __name__ == "__main__":
    typer.run(main)
