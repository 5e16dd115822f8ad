"""The commands and code of the README and the docs, as they are written, on the real model.

Those that train, or that need a trained model, run only under `--all-docs`. Those that need a data set or a cluster are
only parsed.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import typer

from revise_vqatd.cli.main import app
from tests.support.command import wait_until
from tests.support.server import Server

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *(ROOT / name for name in re.findall(r"^\| \[.*\((docs/.*\.md)\)", README.read_text(), re.MULTILINE))]
BLOCK = re.compile(r"^```(\w*)\n((?s:.*?))^```|(?<=\n\n)((?:    .*\n)+)", re.MULTILINE)
ELSEWHERE, SLOW = re.compile(r"\$DATA|s3://"), re.compile(r"train |runs/(tuned|after|vqatd)")


def commands():
    """In the order of the pages, each once. Python is given as a command too."""
    found = re.findall(r"^\t\$\(BIN\)/(revise-vqatd .*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for language, fenced, indented in (block for page in PAGES for block in BLOCK.findall(page.read_text())):
        if language == "python":
            found.append(shlex.join(["python", "-c", fenced]))
        found += (line.strip() for line in indented.replace("\\\n", " ").splitlines())
    return list(dict.fromkeys(found))


@contextmanager
def server(command, **options):
    with subprocess.Popen(shlex.split(command), **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or Server("http://127.0.0.1:8000").is_ready())
            assert process.poll() is None
            yield
        finally:
            process.terminate()


@pytest.mark.parametrize("command", [line for line in commands() if re.search(r"(^|-- )revise-vqatd ", line)])
def test_every_command_has_options_that_exist(command):
    name, *words = shlex.split(command.rpartition("revise-vqatd ")[2], comments=True)
    assert typer.main.get_command(app).commands[name].make_context(name, words).params


def test_every_link_and_benchmark_exists():
    assert set(PAGES[1:]) == set(ROOT.glob("docs/*.md"))
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], (page, anchor)
        for name in re.findall(r"python -m (benchmarks[\w.]*)", page.read_text()):
            assert list(ROOT.glob(f"{name.replace('.', '/')}*")), name


def test_the_commands_run_as_written(request, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    programs = request.config.getoption("--programs") or Path(sys.executable).parent
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_", "PYTHONPATH"))}
    options = {"cwd": tmp_path, "env": plain | {"PATH": f"{programs}:{os.environ['PATH']}"}}
    ours = [line for line in commands() if line.startswith(("revise-vqatd ", "curl ", "python -c "))]
    printed = ""
    with ExitStack() as serving:
        for command in (line for line in ours if not ELSEWHERE.search(line)):
            if SLOW.search(command) and not request.config.getoption("--all-docs"):
                continue
            if command.startswith("revise-vqatd serve"):
                serving.close()
                serving.enter_context(server(command, **options))
                continue
            done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=900, **options)
            assert done.returncode == 0, (command, done.stderr)
            print(f"$ {command}\n{done.stdout}")
            printed += done.stdout
    assert printed.count("Cat, because") >= 2
    assert '"answer":"cat"' in printed
    assert (tmp_path / "runs/demo/report.html").exists()
