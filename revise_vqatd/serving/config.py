"""What to serve: the `args` of a Serve config, or the options of the command. It imports no Ray."""

import ipaddress
import logging
import os
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from yarl import URL

from revise_vqatd import models
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.records import ONLY_FOR, Settings

logger = logging.getLogger(__name__)

KEY_VARIABLE = "REVISE_VQATD_API_KEY"


class Served(BaseModel):
    """One model's deployment."""

    model_config = ConfigDict(extra="forbid")

    model: str
    name: str | None = None
    """What requests call it. By default its hub name, or the last part of its path."""
    settings: Settings = Settings()
    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int = Field(default=1, ge=1)
    target_requests: int = Field(default=8, ge=1)
    """Replicas are added while each has more requests than this."""
    max_queued: int = Field(default=64, ge=1)
    """Requests that may wait for a place in a replica. Any more get 429."""
    idle_seconds: float = Field(default=300, ge=0)
    cpus: float = Field(default=1, gt=0)
    """Reserved for a replica."""
    threads: int | None = Field(default=None, ge=1)
    """By default, its `cpus`."""
    gpus: float = Field(default=0, ge=0, le=1)
    """A share lets several replicas use one GPU."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min-replicas is more than max-replicas")
        for key in ("idle_seconds", "target_requests"):
            if key in self.model_fields_set and self.min_replicas == self.max_replicas:
                logger.warning("%s has no effect while min_replicas and max_replicas are equal", key)
        return self


class Service(BaseModel):
    model_config = ConfigDict(extra="forbid")

    models: list[Served] = Field(min_length=1)
    """The first answers requests that name none."""
    allow_hosts: list[str] = []
    """The only hosts whose image URLs are fetched, each as HOST or HOST:PORT."""

    @field_validator("allow_hosts")
    @classmethod
    def _validate_hosts(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", host) or host.startswith("."):
                raise ValueError(f"expected HOST or HOST:PORT, with no scheme, path or wildcard, got {host!r}")
            URL(f"//{host}")  # Raises ValueError for a port or an address that is out of range.
        return hosts


def parse_service(args: dict[str, Any]) -> Service:
    """Validates the `args` of a Serve config. The error is one line that names the key."""
    try:
        return Service.model_validate(args)
    except ValidationError as error:
        raise UserError(_format_error(error)) from None


def _format_error(error: ValidationError) -> str:
    unknown_key_types = ("extra_forbidden", "unexpected_keyword_argument")
    problem = min(error.errors(), key=lambda problem: problem["type"] not in unknown_key_types)
    message = "unknown key" if problem["type"] in unknown_key_types else problem["msg"].removeprefix("Value error, ")
    path = ".".join(map(str, problem["loc"]))
    return f"{path}: {message}" if path else message


@dataclass(frozen=True)
class Offer:
    """A served model, found."""

    name: str
    reference: ModelRef
    served: Served

    @property
    def deployment(self) -> str:
        return "model-" + re.sub(r"[^\w.-]", "-", self.name)


def offers(service: Service) -> list[Offer]:
    found: dict[str, Offer] = {}
    for served in service.models:
        reference = models.find(served.model)
        served.settings.check_effective(reference.complete(served.settings))
        is_path = reference.name.startswith(("/", "s3://"))
        offer = Offer(
            served.name or (reference.name.rpartition("/")[2] if is_path else reference.name), reference, served
        )
        if found.setdefault(offer.deployment, offer) is not offer:
            raise UserError(f"two models are called {offer.name}; name them, as in --model NAME=MODEL")
    return list(found.values())


def from_command(names: list[str], settings: Settings, **scaling: Any) -> list[Served]:
    """With both kinds of model, a setting that only one kind has goes to that kind."""
    named = [re.fullmatch(r"(?:([\w.-]+)=)?(.*)", name, re.DOTALL).groups() for name in names]  # type: ignore[union-attr]
    kinds = [models.find(model).kind for _, model in named]
    served = []
    for (name, model), kind in zip(named, kinds, strict=True):
        foreign: dict[str, Any] = {key: None for other in set(kinds) - {kind} for key in ONLY_FOR[other]}
        try:
            served.append(Served(model=model, name=name, settings=replace(settings, **foreign), **scaling))
        except ValidationError as error:
            raise UserError(_format_error(error)) from None
    return served


def api_key() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def require_key(host: str | None, key: str | None) -> None:
    if not key and not is_loopback(host):
        raise UserError(f"serving on {host} needs an API key: set {KEY_VARIABLE}, or serve on 127.0.0.1")
