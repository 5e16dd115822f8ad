"""Runs the jars that ship with pycocoevalcap.

Its own wrappers write into site-packages, download CoreNLP unasked, and wait for ever on a stuck process.
"""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import pycocoevalcap

from revise_vqatd.metrics.options import Unavailable

JARS = Path(next(iter(pycocoevalcap.__path__)))
_FLAGS = ("-Dfile.encoding=UTF-8", "-XX:+UseSerialGC", "-XX:-UsePerfData")
_START_SECONDS = 180


def run(classpath: Sequence[Path], arguments: Sequence[str], *, seconds: float, text: str = "") -> str:
    """The output of a Java program that is given `text`, and `seconds` to work in once it has started."""
    command = ["java", *_FLAGS, "-cp", os.pathsep.join(map(str, classpath)), *arguments]
    limit = _START_SECONDS + seconds
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, timeout=limit, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise Unavailable("needs Java on the PATH (Debian and Ubuntu: apt install default-jre-headless)") from error
    except subprocess.TimeoutExpired as error:
        raise Unavailable(f"was stopped, because Java had not finished after {limit:.0f} s") from error
    if done.returncode:
        lines = [line for line in (done.stdout + done.stderr).splitlines() if line[:1].strip()]
        raise Unavailable(f"needs a working Java, which ended with status {done.returncode}: {''.join(lines[-1:])}")
    return done.stdout


def map_lines(jar: Path, arguments: Sequence[str], lines: Sequence[str]) -> list[str]:
    """One line of a Java program's output for each line of input."""
    output = run([jar], arguments, seconds=len(lines) / 10, text="".join(f"{line}\n" for line in lines))
    replies = output.split("\n")[:-1]
    if len(replies) != len(lines):
        raise Unavailable(f"needs a line from Java for each text, but got {len(replies)} for {len(lines)}")
    return replies
