"""Three local nodes, through the Jobs API and `--address`."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from revise_vqatd.data import storage
from revise_vqatd.data.runs import Run
from tests.support.cluster import free_port, local_cluster
from tests.support.command import family, run, wait_until
from tests.support.files import THINGS, encode, picture, questions, write_lines
from tests.support.server import Server

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(s3_server):
    with local_cluster(workers=2) as running:
        yield running


def test_a_submitted_job_survives_a_lost_node_and_takes_up_a_new_one(cluster, bucket, smolvlm):
    for number in range(250):
        storage.write_bytes(f"{bucket}/photos/{number}.png", encode(picture(number)))
    storage.write_bytes(f"{bucket}/ask.txt", "\n".join(f"Is there a {thing}?" for thing in THINGS).encode())
    storage.copy_tree(smolvlm, f"{bucket}/model")
    words = [f"{bucket}/photos", "--questions", f"{bucket}/ask.txt", "--output", f"{bucket}/run"]
    entry = [sys.executable, "annotate.py", *words, "--model", f"{bucket}/model", "--max-steps", "1"]
    submit = ["job", "submit", "--address", cluster.dashboard, "--working-dir", ROOT / "jobs", "--", *entry]
    job = subprocess.Popen(
        [Path(sys.executable).with_name("ray"), *submit], env=cluster.environment, stdout=subprocess.PIPE, text=True
    )
    output = Run(f"{bucket}/run")

    def actors():
        return set(family(cluster.owner, "MapBatches(Explain)"))

    wait_until(lambda: job.poll() is not None or len(actors()) == 2)
    first = actors()
    cluster.kill_node()
    cluster.add_node()
    wait_until(lambda: job.poll() is not None or actors() - first)
    assert job.poll() is None, job.communicate()[0]
    assert "succeeded" in job.communicate(timeout=600)[0]
    finished = output.finished()
    assert len(set(finished["id"].to_pylist())) == len(finished) == finished["error"].null_count == 3000


def test_training_spans_two_nodes(cluster, bucket, smolvlm, tmp_path):
    write_lines(tmp_path / "rows.jsonl", questions(tmp_path, 8))
    storage.copy_tree(tmp_path, bucket)
    storage.copy_tree(smolvlm, f"{bucket}/base")
    words = [f"{bucket}/rows.jsonl", "--output", f"{bucket}/model", "--model", f"{bucket}/base", "--workers", 2]
    assert "for 6 steps" in run("train", "revise", *words, "--address", cluster.address, env=cluster.environment).stdout
    assert storage.exists(f"{bucket}/model/trained.safetensors")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_path_that_other_nodes_cannot_see_is_refused_at_the_start(cluster, smolvlm, tmp_path):
    """Each process has its own /proc/self/cwd, as each machine has its own disk."""
    words = [write_lines(tmp_path / "rows.jsonl", questions(tmp_path, 2)), "--output", "/proc/self/cwd/run"]
    words += ["--model", smolvlm, "--address", cluster.address]
    done = run("annotate", *words, env=cluster.environment, cwd=tmp_path, check=False)
    assert "cannot see /proc/self/cwd/run" in done.stderr
    assert "Loading the model" not in done.stderr


def test_the_serve_config_deploys_and_scales_from_zero_and_back(cluster, smolvlm, tmp_path):
    """The file as shipped, with a tiny model on CPUs."""
    config = yaml.safe_load((ROOT / "serve/config.yaml").read_text())
    [application], server = config["applications"], Server(f"http://127.0.0.1:{(port := free_port())}")
    config["http_options"]["port"] = port
    for served in application["args"]["models"]:
        served |= {"model": smolvlm, "gpus": 0, "min_replicas": 0, "idle_seconds": 1}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    serve = [
        Path(sys.executable).with_name("serve"),
        "deploy",
        "--address",
        cluster.dashboard,
        tmp_path / "config.yaml",
    ]
    subprocess.run(serve, env=cluster.environment, check=True)
    wait_until(server.is_ready)
    assert server.metric("replicas") == 0
    assert server.explain(encode(picture(0)), "What?", model="vqatd").json()["model"] == "vqatd"
    wait_until(lambda: server.metric("replicas") == 0)
