"""Runs the loop on Ray Train, and starts it again from its checkpoint when a worker or node is lost."""

import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray
import ray.train
import torch.distributed as dist
from ray._private.services import JEMALLOC_SO
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _set_torch_distributed_env_vars, _TorchBackend

from revise_vqatd.data import storage
from revise_vqatd.pipelines import pool as pools
from revise_vqatd.pipelines.cluster import is_embedded
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.retries import persist
from revise_vqatd.pipelines.training import loop
from revise_vqatd.pipelines.training.failures import classify_failure
from revise_vqatd.pipelines.training.plan import Plan
from revise_vqatd.pipelines.training.supervisor import Supervisor

POLL_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 15


def launch(
    plan: Plan,
    lessons: pa.Table,
    validation: pa.Table | None,
    fit_pool: Callable[[], pools.Pool],
    check_lock: Callable[[], None],
    progress: Progress,
) -> None:
    """Each attempt takes the workers that the cluster has then, so the run outlives a node that is not replaced."""
    lessons_ref, validation_ref = ray.put(lessons), None if validation is None else ray.put(validation)
    record: dict[str, Any] = {"saved": 0}
    title = f"Training the {plan.part}" if plan.part else "Training"

    def show_progress(reported: dict[str, Any]) -> None:
        if not reported:
            return
        if "step" not in record and (count := reported["truncated_explanations"]):
            progress.note(f"Explanations past the length limit: {count:,}. Each is taught up to it, with no end token")
        record.update(reported)
        progress.advance(title, record["step"], record["steps"], _losses(record))

    def attempt() -> None:
        supervisor = Supervisor.options(**pools.on_this_node()).remote()  # type: ignore[attr-defined]
        work = loop.Work(replace(plan, pool=fit_pool()), lessons_ref, validation_ref, supervisor)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            ended = _in_background(_trainer(work, directory).fit)
            try:
                is_done = False
                while not is_done:
                    is_done = bool(wait([ended], POLL_SECONDS).done)
                    check_lock()
                    show_progress(ray.get(supervisor.poll_record.remote()))
            finally:
                if not ended.done():
                    _stop_workers(supervisor, ended)
        if error := ended.exception():
            raise classify_failure(error)

    persist(attempt, lambda: record["saved"], progress)


def _stop_workers(supervisor: Any, ended: Future[Any]) -> None:
    """After Ctrl-C or a lost lock. A Ray that the caller started outlives this call, and would go on training."""
    with suppress(ray.exceptions.RayError):
        if ray.get(supervisor.stop_workers.remote(), timeout=STOP_TIMEOUT_SECONDS):
            wait([ended], STOP_TIMEOUT_SECONDS)


def _trainer(work: loop.Work, folder: str) -> TorchTrainer:
    pool = work.plan.pool
    filesystem, path = storage.filesystem(folder if is_embedded() else work.plan.state)
    return TorchTrainer(
        lambda: loop.run(work),
        torch_config=_OnThisMachine(meeting_place=f"file://{folder}/store") if is_embedded() else TorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=pool.workers, use_gpu=pool.gpu, resources_per_worker={"CPU": pool.threads, "GPU": int(pool.gpu)}
        ),
        run_config=ray.train.RunConfig(
            "ray",
            path,
            filesystem,
            ray.train.FailureConfig(controller_failure_limit=3),
            worker_runtime_env={"env_vars": {"OMP_NUM_THREADS": str(pool.threads), **_allocator(pool)}},
        ),
    )


def _allocator(pool: pools.Pool) -> dict[str, str]:
    """Ray's jemalloc, told to keep what is freed for a while. On a CPU, glibc's malloc can take a third of a step."""
    if pool.gpu or not JEMALLOC_SO:
        return {}
    return {
        "LD_PRELOAD": JEMALLOC_SO,
        "MALLOC_CONF": "narenas:128,oversize_threshold:0,dirty_decay_ms:120000",
    }


def _in_background(function: Callable[[], Any]) -> Future[Any]:
    """On the main thread, Ray Train would take over Ctrl-C and exit as if all had gone well."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def _losses(record: dict[str, Any]) -> str:
    validation = "".join(f", validation {loss:.3f}" for loss in record.get("validation_losses", ())[-1:])
    return f"loss {record['loss']:.3f}{validation}"


@dataclass
class _OnThisMachine(TorchConfig):
    """Workers meet through a file. torch's usual meeting place is a port that is open to the whole network."""

    meeting_place: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join, backend=backend, meeting_place=backend_config.meeting_place)


def _join(backend: str, meeting_place: str) -> None:
    _set_torch_distributed_env_vars()
    dist.init_process_group(
        backend, meeting_place, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
    )
