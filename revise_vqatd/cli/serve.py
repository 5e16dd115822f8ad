"""`revise-vqatd serve`"""

import io
import threading
from contextlib import redirect_stdout, suppress
from typing import Annotated

from typer import Option

from revise_vqatd.cli import options
from revise_vqatd.records import DEFAULT_MODEL, Settings

SCALING = "Scaling, for each model"


@options.grouped
def serve(
    *,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]MODEL", help="May be repeated.", show_default=DEFAULT_MODEL, rich_help_panel=options.MODEL
        ),
    ] = None,
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    host: Annotated[str, Option(help="Any but loopback needs a key in REVISE_VQATD_API_KEY.")] = "127.0.0.1",
    allow_host: Annotated[list[str] | None, Option(help="Fetch image URLs from this host. May be repeated.")] = None,
    min_replicas: Annotated[int, Option(min=0, help="0 frees an idle model.", rich_help_panel=SCALING)] = 1,
    max_replicas: Annotated[int, Option(min=1, rich_help_panel=SCALING)] = 1,
    max_queued: Annotated[int, Option(min=1, help="Waiting requests, before 429.", rich_help_panel=SCALING)] = 64,
    idle_seconds: Annotated[
        float | None, Option(min=0, help="Before a replica is let go.", show_default="300", rich_help_panel=SCALING)
    ] = None,
    settings: Settings,
    address: options.Address = None,
    device: options.DeviceName = "auto",
) -> None:
    """Serve models over HTTP on Ray Serve, with a page to try them."""
    from revise_vqatd.cli.display import err, plain
    from revise_vqatd.serving import config
    from revise_vqatd.serving.local import serving

    scaling: dict[str, float] = {"min_replicas": min_replicas, "max_replicas": max_replicas, "max_queued": max_queued}
    if idle_seconds is not None:
        scaling["idle_seconds"] = idle_seconds
    served = config.from_command(model or [DEFAULT_MODEL], settings, **scaling)
    service = config.parse_service({"models": served, "allow_hosts": allow_host or []})
    quiet = redirect_stdout(io.StringIO())  # Ray prints there whenever a replica ends.
    with quiet, suppress(KeyboardInterrupt), serving(service, host, port, address, device) as server:
        err.print(plain(f"Serving {', '.join(server.names)} at {server.url}"))
        threading.Event().wait()
