"""The command with its own Ray: where it connects, what it leaves behind, and how it resumes."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest

from revise_vqatd.data.runs import Run
from tests.support.command import COMMAND, family, is_alive, run, start, wait_until
from tests.support.files import questions, results, write_lines

ADDRESS = re.compile(r'inet_addr\("(.+?)"\)|inet_pton\(AF_INET6, "(.+?)"')


def annotate_words(folder, model, count):
    rows = write_lines(folder / "rows.jsonl", questions(folder, count, per_image=1))
    return ["annotate", rows, "--output", folder / "run", "--model", model, "--max-steps", "1"]


def read_status(output):
    return json.loads(run("status", output.folder, "--json").stdout)


def addresses(trace):
    """All that were bound, connected or sent to."""
    found = {ipaddress.ip_address(four or six) for four, six in ADDRESS.findall(trace)}
    return {getattr(address, "ipv4_mapped", None) or address for address in found}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("command", ["annotate", pytest.param("train", marks=pytest.mark.slow)])
def test_ray_stays_on_loopback_and_ends_with_the_command(smolvlm, tmp_path, command):
    """strace returns only when every process that it follows has ended."""
    words = annotate_words(tmp_path, smolvlm, 4)
    words = words if command == "annotate" else ["train", "revise", *words[1:6]]
    trace = ["strace", "-f", "--seccomp-bpf", "-o", tmp_path / "trace", "-e", "bind,connect,sendto,sendmsg,sendmmsg"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "NCCL_"))}
    done = subprocess.run([*trace, *COMMAND, *words, "--json"], env=plain, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    seen = addresses((tmp_path / "trace").read_text())
    assert seen
    assert [address for address in seen if not address.is_loopback] == []
    assert json.loads(done.stdout)
    assert all(len(line) < 70 for line in done.stderr.splitlines()), "only progress is shown, not Ray's logs"


@pytest.mark.slow
def test_a_run_outlasts_ctrl_c_a_killed_driver_and_a_killed_actor(smolvlm, tmp_path):
    words, output = annotate_words(tmp_path, smolvlm, 2500), Run(str(tmp_path / "run"))

    def wait_for_a_new_file():
        before = len(output.files())
        wait_until(lambda: len(output.files()) > before)

    for ending in (signal.SIGINT, signal.SIGKILL):
        driver = start(*words)
        wait_for_a_new_file()
        assert "another process is writing" in run(*words, check=False).stderr
        running = read_status(output)
        assert (running["writer_alive"], running["rows"] + running["remaining"]) == (True, 2500)
        processes = family(driver)
        driver.send_signal(ending)
        assert "Traceback" not in driver.communicate(timeout=60)[1]
        assert driver.returncode != 0
        wait_until(lambda processes=processes: not any(map(is_alive, processes)), seconds=10)

    kept = len(results(output.folder))
    killed = read_status(output)
    assert (killed["writer_alive"], killed["rows"], killed["remaining"]) == (False, kept, 2500 - kept)
    assert killed["seconds_left"] == pytest.approx(killed["remaining"] / killed["questions_per_s"])
    wait_until(lambda: list(Path(killed["logs"]).glob("ray/*/raylet.out")), seconds=30)
    driver = start(*words, "--json")
    wait_for_a_new_file()
    family(driver, "MapBatches(Explain)")[0].kill()
    printed, complaints = driver.communicate(timeout=600)
    assert driver.returncode == 0, complaints
    assert json.loads(printed)["added"] <= 2500 - kept + 128
    assert [row["error"] for row in results(output.folder).values()] == [None] * 2500


@pytest.mark.slow
def test_a_model_that_will_not_load_gives_one_line_and_leaves_no_process(smolvlm, tmp_path):
    broken = shutil.copytree(smolvlm, tmp_path / "model")
    (broken / "model.safetensors").write_bytes(b"cut short")
    driver = start(*annotate_words(tmp_path, broken, 2))
    wait_until(lambda: family(driver, "raylet"))
    processes = family(driver)
    last_line = driver.communicate(timeout=120)[1].splitlines()[-1]
    assert last_line.startswith("Error: cannot load the model")
    log_directory = Path(last_line.rpartition("Logs: ")[2])
    assert "Traceback" in (log_directory / "driver.log").read_text()
    assert next(log_directory.glob("ray/*/raylet.out")).stat().st_size
    assert driver.returncode == 1
    assert not any(map(is_alive, processes))


def test_a_ray_that_cannot_start_is_retried_and_gives_one_line(smolvlm, tmp_path):
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": "not JSON", "TMPDIR": str(tmp_path)}
    stderr = run(*annotate_words(tmp_path, smolvlm, 2), check=False, env=environment).stderr
    assert "Traceback" not in stderr
    assert stderr.splitlines()[-1].startswith("Error: the embedded Ray did not start in 4 attempts")
    assert len(list(Path(stderr.rpartition("Logs: ")[2].strip()).glob("ray/*/head.log"))) == 4


@pytest.mark.parametrize("arguments", [("--verbose", "status", "nowhere"), ("status", "nowhere", "--verbose")])
def test_verbose_adds_the_traceback_before_the_last_line(arguments):
    verbose = run(*arguments, check=False).stderr
    assert "Traceback" in verbose
    assert verbose.splitlines()[-1:] == run("status", "nowhere", check=False).stderr.splitlines()


def test_version_is_that_of_the_project():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run("--version").stdout.split() == [project["name"], project["version"]]
