"""The Serve application. `serve/config.yaml` names `build`."""

import math
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from revise_vqatd.serving import config
from revise_vqatd.serving.config import Offer
from revise_vqatd.serving.desk import Desk
from revise_vqatd.serving.refusals import RETRY_SECONDS
from revise_vqatd.serving.replica import Replica, listen_on_this_node_only
from revise_vqatd.serving.routes import application

CPU_REQUESTS, GPU_REQUESTS = 32, 256
"""The most that one replica holds. The rest wait at the ingress, where a new replica can take them."""
SPARE_REQUESTS = 32
HEALTH_CHECK_SECONDS = 2
"""Serve replaces a replica after three consecutive failures."""
QUIET = {"enable_access_log": False}


def build(args: dict[str, Any]) -> serve.Application:
    service = config.parse_service(args)
    return assemble(config.offers(service), service.allow_hosts, key=None)


def assemble(offers: list[Offer], allow_hosts: list[str], key: str | None) -> serve.Application:
    """Without a `key`, the ingress takes the one in its own environment."""
    room = 2 * _count_request_slots(offers) + SPARE_REQUESTS  # Each slot has one more for an upload in progress.
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=room,
        max_queued_requests=room,
        max_constructor_retry_count=1,
        backpressure_config={"status_code": 429, "retry_after_s": RETRY_SECONDS},
        graceful_shutdown_wait_loop_s=0.2,
        logging_config=QUIET,
    )
    return ingress.bind(offers, [_deployment(offer) for offer in offers], allow_hosts, key)


class Ingress:
    def __init__(self, offers: list[Offer], handles: list[DeploymentHandle], hosts: list[str], key: str | None) -> None:
        listen_on_this_node_only()
        key = key or config.api_key()
        config.require_key(_get_global_client().http_config.host, key)
        self._application = application(Desk(offers, handles), hosts, key, _count_request_slots(offers))

    def __serve_build_asgi_app__(self) -> Any:
        return self._application


def _deployment(offer: Offer) -> serve.Application:
    served = offer.served
    threads = served.threads or math.ceil(served.cpus)
    return serve.deployment(
        Replica,
        name=offer.deployment,
        ray_actor_options={"num_cpus": served.cpus, "num_gpus": served.gpus},
        max_ongoing_requests=_places(offer),
        max_queued_requests=served.max_queued,
        autoscaling_config={
            "min_replicas": served.min_replicas,
            "max_replicas": served.max_replicas,
            "target_ongoing_requests": served.target_requests,
            "metrics_interval_s": 1,
            "look_back_period_s": 4,
            "upscale_delay_s": 2,
            "downscale_delay_s": served.idle_seconds,
        },
        graceful_shutdown_wait_loop_s=0.2,
        health_check_period_s=HEALTH_CHECK_SECONDS,
        max_constructor_retry_count=3,
        logging_config=QUIET,
    ).bind(offer.reference, served.settings, threads)


def _count_request_slots(offers: list[Offer]) -> int:
    """How many requests the models can run or queue at once."""
    return sum(offer.served.max_queued + offer.served.max_replicas * _places(offer) for offer in offers)


def _places(offer: Offer) -> int:
    return GPU_REQUESTS if offer.served.gpus else CPU_REQUESTS
