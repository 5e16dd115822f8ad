"""Connects to a Ray cluster, or starts one that never leaves this machine."""

import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from revise_vqatd import logs
from revise_vqatd.errors import TransientError, UserError
from revise_vqatd.pipelines.head import HEAD_LOG

logger = logging.getLogger(__name__)

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}
LOOPBACK = {
    # Ray's name for "this node is part of a cluster". Left on, Ray probes a public address and listens on the LAN.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_AUTH_MODE": "token",
}
KEEP_WORKERS = {"RAY_idle_worker_killing_time_threshold_ms": "600000"}
"""While models hold every core, Ray ends a helper after one idle second, so each block would pay for a new one."""
START_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": "300",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_health_check_failure_threshold": "100",
}
"""Ray's defaults expire on a machine whose load is several times its core count."""
START_ATTEMPTS = 4
SPREAD_FROM = 32
"""Fewer files than this are read sooner than Ray starts."""
_TOKEN = secrets.token_hex(32)


@contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Ray reads its settings on import, so import modules that use it inside this block. Blocks may nest."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
    elif address:
        with _environment(QUIET), _driver(address):
            yield
    else:
        with _environment({**QUIET, **LOOPBACK, "RAY_AUTH_TOKEN": _TOKEN}), _head() as embedded, _driver(embedded):
            yield


def spread(address: str | None, stack: ExitStack) -> Callable[..., Iterable[Any]]:
    """A `map` for reading an input's files. Many files are read on Ray, which `stack` then keeps open."""

    def map_on_ray(function: Callable[[Any], Any], parts: Iterable[Any]) -> Iterable[Any]:
        parts = list(parts)
        if len(parts) < SPREAD_FROM:
            return map(function, parts)
        stack.enter_context(connect(address))
        import ray

        from revise_vqatd.pipelines.pool import get

        task = ray.remote(lambda part: function(part))
        return get([task.remote(part) for part in parts])

    return map_on_ray


def is_embedded() -> bool:
    return os.environ.get("RAY_AUTH_TOKEN") == _TOKEN


@contextmanager
def _driver(address: str) -> Iterator[None]:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with _muted():  # Ray's core announces that it has been told to be quiet.
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"cannot connect to Ray at {address}: {str(error).splitlines()[0]}") from error
    try:
        if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own prints a stack trace, and exits.
        import ray.data

        for name in ("ray", "ray.data"):
            logs.redirect_logger(name)
        logging.getLogger("ray").setLevel(logging.INFO)
        logger.info("Connected to Ray at %s, with %s", address, ray.cluster_resources())
        warnings.filterwarnings("ignore", "The maximum number of concurrent tasks")  # A job of few blocks is no fault.
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        yield
    finally:
        ray.shutdown()


@contextmanager
def _head() -> Iterator[str]:
    """Starts an embedded Ray, and yields its address. A start that fails, as on an overloaded machine, is retried."""
    for attempt in range(1, START_ATTEMPTS + 1):
        directory = Path(tempfile.mkdtemp(prefix="rv", dir="/tmp"))  # Short, as the paths of sockets must be.
        with _spawn_head(directory) as head:
            try:
                _import_ray_for_loopback()
                assert head.stdout
                if address := head.stdout.readline().strip():
                    yield address
                    return
                cause = ["no output", *(directory / HEAD_LOG).read_text(errors="replace").strip().splitlines()][-1]
                logger.info("The embedded Ray did not start, attempt %d of %d: %s", attempt, START_ATTEMPTS, cause)
            finally:
                head.communicate()
    raise TransientError(f"the embedded Ray did not start in {START_ATTEMPTS} attempts: {cause}")


def _spawn_head(directory: Path) -> subprocess.Popen[str]:
    log_directory = logs.get_log_directory()
    arguments = [directory, log_directory / logs.RAY_LOGS / directory.name] if log_directory else [directory]
    environment = {**KEEP_WORKERS, **START_TIMEOUTS, **os.environ, "HOME": str(private_home(directory))}
    with (directory / HEAD_LOG).open("w") as errors:
        return subprocess.Popen(
            [sys.executable, "-m", "revise_vqatd.pipelines.head", *arguments],
            env=environment | {"RAY_BACKEND_LOG_LEVEL": "info"},  # Its processes log to files, not to the terminal.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )


def _import_ray_for_loopback() -> None:
    import ray._private.ray_constants
    import ray.data

    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # For a caller that had imported Ray already.


def private_home(folder: Path) -> Path:
    """The user's home, plus an empty cluster config. Without one, Ray asks the clouds' metadata services who it is."""
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for entry in Path.home().glob("*"):
        if entry.name not in {"ray_bootstrap_config.yaml", ".ray"}:
            (home / entry.name).symlink_to(entry)
    return home


@contextmanager
def _muted() -> Iterator[None]:
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    with Path(os.devnull).open("w") as nowhere:
        for stream in originals:
            os.dup2(nowhere.fileno(), stream)
    try:
        yield
    finally:
        for stream, original in originals.items():
            os.dup2(original, stream)
            os.close(original)


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
