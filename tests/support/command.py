"""The installed command, as a user runs it."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

COMMAND = [sys.executable, "-m", "revise_vqatd.cli.main"]


def run(*words, check=True, **options):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, check=False, **options)
    assert not (check and done.returncode), done.stderr
    return done


def start(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return psutil.Popen([*COMMAND, *map(str, words)], text=True, **pipes | options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(process, named=""):
    """The live descendants of a process whose command line holds `named`."""
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if is_alive(child) and named in " ".join(child.cmdline()):
                found.append(child)
    return found
