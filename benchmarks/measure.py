"""What the benchmarks share: reading rows, and running the command under a memory meter."""

import json
import sys
import time
from typing import NamedTuple

import psutil

from revise_vqatd.data.images import decode
from revise_vqatd.data.inputs import read_input
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.source import Source
from tests.support.command import family, start

SAMPLE_SECONDS = 2


class Measured(NamedTuple):
    printed: dict
    seconds: float
    peak_gb: float
    """The proportional set size of the command and all of its Ray."""


def rows_of(path, limit=None):
    return read_input(Source(str(path))).slice(0, limit).to_pylist()


def phone_photo(location):
    """A picture, enlarged to 12 megapixels."""
    return decode(read_image(location)).resize((4000, 3000))


def measure(*words):
    began, peak, driver = time.perf_counter(), 0, start(*words, "--json", stderr=None)
    while driver.poll() is None:
        peak = max(peak, sum(map(_memory, [driver, *family(driver)])))
        time.sleep(SAMPLE_SECONDS)
    if driver.returncode:
        sys.exit(driver.returncode)
    return Measured(json.loads(driver.stdout.read()), time.perf_counter() - began, peak / 1e9)


def _memory(process):
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0
