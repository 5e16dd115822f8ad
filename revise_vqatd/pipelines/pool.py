"""Fits model workers to a cluster, and checks that its nodes can do the job."""

import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray.data.exceptions import SystemException
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from revise_vqatd import models
from revise_vqatd.decoding.memory import collect_rarely
from revise_vqatd.errors import TransientError, UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines.cluster import is_embedded
from revise_vqatd.records import Placement, Settings

THREADS = 4
"""Cores for one CPU worker. A small model gains little from more."""
SMALL_MODEL = 100_000_000
"""With fewer parameters, most of the time goes to Python, and each core is better off with a worker of its own."""
WORKER_BYTES, BYTES_PER_PARAMETER = 1_500_000_000, 8
"""For torch itself, and for fp32 weights, the vision tower and the cache, by the size of the language model."""


@dataclass(frozen=True)
class Pool:
    """`workers` fit now. Unless the pool is `fixed`, it grows with the cluster."""

    workers: int
    threads: int
    gpu: bool
    fixed: bool
    shared: int = 0
    """Cores of each worker that it does not reserve, so that other stages can be scheduled."""

    @property
    def resources(self) -> dict[str, int]:
        return {"num_cpus": self.threads - self.shared, "num_gpus": int(self.gpu)}

    def run[Output](self, function: Callable[..., Output], *args: Any) -> Output:
        """Calls `function` where a worker would run, in a process that then exits and frees its memory."""
        return get(ray.remote(max_calls=1, **self.resources)(function).remote(*args))


def fit(parameters: int, placement: Placement, usual_threads: int = THREADS) -> Pool:
    workers, device = placement.workers, placement.device
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    could_have = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    fixed = is_embedded() or workers is not None
    if device == "cuda" or (device == "auto" and (gpus or could_have.get("GPU"))):
        if (workers or 1) > max(gpus, could_have.get("GPU", 0)):
            raise UserError(f"{workers or 1} GPU workers are needed, but Ray has {gpus} GPUs and cannot add enough")
        return Pool(workers or max(gpus, 1), threads=1, gpu=True, fixed=fixed)
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if (workers or 1) > max(sum(cores), could_have.get("CPU", 0)):
        raise UserError(f"{workers or 1} workers need a CPU each, but Ray has {sum(cores)}")
    if workers:
        sizes = (size for size in range(max(cores, default=1), 0, -1) if sum(n // size for n in cores) >= workers)
        return Pool(workers, next(sizes, 1), gpu=False, fixed=True)
    threads = min(cores, default=1)
    memory = min(node["memory"] for node in nodes if node.get("CPU")) if cores else 0
    threads //= max(1, min(threads // usual_threads, int(memory // (WORKER_BYTES + parameters * BYTES_PER_PARAMETER))))
    return Pool(max(1, sum(n // threads for n in cores)), threads, gpu=False, fixed=fixed)


def get(reference: Any) -> Any:
    """`ray.get`, with a remote `UserError` or `TransientError` raised as itself."""
    try:
        return ray.get(reference)
    except (UserError, TransientError) as error:
        raise cause_of(error) from None


def cause_of(error: BaseException) -> BaseException:
    """The exception that began it, under Ray's wrappers."""
    inner = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
    if inner is None and type(error).__module__.startswith("ray."):
        inner = error.__cause__
    return cause_of(inner) if inner and not isinstance(inner, SystemException) else error


def on_this_node() -> dict[str, Any]:
    """Options for an actor that should last as long as the driver, which a spot machine may not."""
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)}


def local_folders(locations: Sequence[str], rows: pa.Table) -> list[str]:
    """The nearest folder that this machine has of each local location, and of the first picture in `rows`."""
    pictures = rows["image"].drop_null()[:1].to_pylist()
    paths = (Path(location) for location in (*locations, *pictures) if location.startswith("/"))
    return [str(next(folder for folder in (path, *path.parents) if folder.is_dir())) for path in paths]


def require_visible(paths: Sequence[str]) -> None:
    """Refuses a local path that this node does not have."""
    for path in paths:
        if not Path(path).exists():
            raise UserError(f"node {platform.node()} cannot see {path}; use s3:// or storage that all nodes mount")


def require_visible_everywhere(paths: Sequence[str]) -> None:
    if is_embedded() or not paths:
        return
    check = ray.remote(num_cpus=0)(require_visible)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    get([check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n, soft=True)).remote(paths) for n in nodes])


def use_threads(count: int) -> None:
    """Gives torch exactly this worker's share of the cores. Call it before anything else imports torch."""
    os.environ["OMP_NUM_THREADS"] = str(count)
    collect_rarely()
    import torch

    torch.set_num_threads(count)


def prepare_model(model: ModelRef, settings: Settings) -> tuple[Settings, str]:
    """Run on a worker's node: fetches the weights, and returns the settings for its device and that device's name."""
    import torch

    settings = models.settle(model, settings)
    model.fetch(settings.paper)
    if torch.cuda.is_available():
        return settings, torch.cuda.get_device_name()
    return settings, torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
