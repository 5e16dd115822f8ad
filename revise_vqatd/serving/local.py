"""Serves from this process, until it is told to stop."""

import logging
import math
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from revise_vqatd.errors import UserError
from revise_vqatd.pipelines.cluster import connect, is_embedded
from revise_vqatd.records import Device, Placement
from revise_vqatd.serving import config
from revise_vqatd.serving.config import Offer, Service

APPLICATION = "revise-vqatd"


@dataclass(frozen=True)
class Server:
    url: str
    names: list[str]


@contextmanager
def serving(service: Service, host: str, port: int, address: str | None, device: Device) -> Iterator[Server]:
    """On leaving, requests that are under way get some seconds to finish."""
    config.require_key(host, key := config.api_key())
    offers = config.offers(service)
    if not address:
        _require_free(host, port)
    with connect(address):
        from ray import serve

        from revise_vqatd.serving.app import assemble

        if not is_embedded() and serve.status().proxies:
            raise UserError("Ray Serve already runs on that cluster; add the models to its config with `serve deploy`")
        offers = _placed(offers, device)
        logging.getLogger("ray.serve").disabled = True
        try:
            serve.start("HeadOnly", {"host": host, "port": port})
            try:
                serve.run(assemble(offers, service.allow_hosts, key), name=APPLICATION)
            except RuntimeError as error:
                causes = re.findall(r"^[\w.]*Error: (.+)", str(error), re.MULTILINE) or [str(error)]
                raise UserError(f"the server did not start: {causes[-1]}") from None
            yield Server(f"http://{f'[{host}]' if ':' in host else host}:{port}", [offer.name for offer in offers])
        finally:
            serve.shutdown()


def _placed(offers: list[Offer], device: Device) -> list[Offer]:
    """Shares out the hardware so that every replica fits at once. Models share cores, as one is often idle."""
    import ray

    from revise_vqatd.pipelines import pool as pools

    pool = pools.fit(max(offer.reference.parameters for offer in offers), Placement(None, None, device))
    replicas, cores = sum(offer.served.max_replicas for offer in offers), ray.cluster_resources().get("CPU", 1)
    largest = int(max(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["Alive"]))
    placed = []
    for offer in offers:
        if not offer.served.min_replicas:  # Otherwise its first request would wait for the download, or find the fault.
            pool.run(pools.prepare_model, offer.reference, offer.served.settings)
        shares = {
            "cpus": 1 / math.ceil(replicas / cores),
            "gpus": 1 / math.ceil(replicas / pool.workers) if pool.gpu else 0,
            "threads": 1 if pool.gpu else max(1, min(largest, int(cores // offer.served.max_replicas))),
        }
        floored = {name: math.floor(1000 * share) / 1000 if share < 1 else int(share) for name, share in shares.items()}
        placed.append(replace(offer, served=offer.served.model_copy(update=floored)))
    return placed


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror.partition(' (')[0]}") from None  # type: ignore[union-attr]
