"""Finds, loads and saves models of either kind. Finding one imports no torch, so that a driver stays small."""

import json
from dataclasses import replace
from typing import Any

from revise_vqatd.data import hub, storage
from revise_vqatd.data.model_card import model_card
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import Explainer, ModelRef
from revise_vqatd.records import Settings
from revise_vqatd.revise.folder import Backboned

FORMAT = 1


def find(name: str, revision: str | None = None) -> ModelRef:
    """Reads what kind of model a hub name, folder or URI holds, without fetching its weights."""
    name = hub.locate(name)
    revision = revision or hub.latest_revision(name)
    if not (file := hub.fetch(name, revision, hub.SETTINGS) / hub.CARD).exists():
        return Backboned.untrained(name, revision)
    card = hub.read_json(name, file)
    if card.get("format") != FORMAT:
        raise UserError(f"{name} has format {card.get('format')}; upgrade revise-vqatd, which reads format {FORMAT}")
    if card.get("kind") != "vqatd":
        return Backboned.from_card(name, revision, card)
    from revise_vqatd.vqatd.folder import VqaTd

    return VqaTd.from_card(name, revision, card)


def settle(model: ModelRef, settings: Settings) -> Settings:
    """Settings with nothing left open, for the device of this process."""
    from revise_vqatd.decoding.precision import best_device, choose_precision

    precision = choose_precision(settings.precision, best_device(), int8=model.int8 and not settings.paper)
    return replace(model.complete(settings), precision=precision)


def load_explainer(model: ModelRef, settings: Settings) -> Explainer[Any]:
    return model.explainer(settle(model, settings))


def seal(folder: str, start: ModelRef, paper: bool, training: dict[str, Any]) -> None:
    """Makes a model of a folder that holds trained tensors. Until its last line has run, the folder is not one."""
    card = {"format": FORMAT, "kind": start.kind, **start.card(paper), "training": training}
    storage.write_bytes(storage.join(folder, "README.md"), model_card(start.kind, start.bases, training).encode())
    storage.write_bytes(storage.join(folder, hub.CARD), json.dumps(card, indent=2).encode())
