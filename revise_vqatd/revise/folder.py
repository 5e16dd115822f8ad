"""A ReVisE model by name: which backbone its files hold, and how to load it. Finding one imports no torch."""

import pkgutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from safetensors import SafetensorError, safe_open

from revise_vqatd.data import hub
from revise_vqatd.data.bases import compute_base_digests, resolve_base
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.records import Framing, Look, Settings, Tuning, Weights

if TYPE_CHECKING:
    from revise_vqatd.interfaces import Explainer, Learner

PASSES = 5
PAPER_BEAMS = 5


@dataclass(frozen=True)
class Family:
    """An architecture that can serve as ReVisE's backbone."""

    backbone: str
    learner: str
    looks: tuple[Look, ...]
    heat_map: str
    int8: bool = False


BLIP2 = Family(
    "revise_vqatd.revise.blip2:Blip2T5",
    "revise_vqatd.revise.learners:Blip2Learner",
    looks=("explicit", "implicit"),
    heat_map="Grad-CAM of the answer and explanation, on the image encoder's features",
)
FAMILIES = {
    "idefics3/llama": Family(
        "revise_vqatd.revise.smolvlm:SmolVLM",
        "revise_vqatd.revise.learners:SmolVLMLearner",
        looks=("attended", "random"),
        heat_map="Attention of the explanation's words to the picture",
        int8=True,
    ),
    "blip-2/t5": BLIP2,
    "blip-2/opt": replace(BLIP2, backbone="revise_vqatd.revise.blip2_opt:Blip2Opt"),
}
"""By the `model_type` of a config and that of its language model."""


@dataclass(frozen=True)
class Backboned(ModelRef):
    kind: ClassVar = "revise"

    base: str
    base_revision: str
    family: Family
    paper_prompt: bool | None = None
    """Whether a trained model learnt the paper's prompt or ours. None for a base model."""
    trained_vision: bool = False
    """Whether the trained tensors must include the vision encoder's."""

    @classmethod
    def untrained(cls, name: str, revision: str) -> Backboned:
        folder = hub.fetch(name, revision, hub.SETTINGS)
        config = hub.read_json(name, folder / "config.json")
        architecture = f"{config.get('model_type')}/{config.get('text_config', {}).get('model_type')}"
        if architecture not in FAMILIES:
            known = f"SmolVLM and BLIP-2 ({', '.join(FAMILIES)})"
            raise UserError(f"{name} is a {architecture.removesuffix('/None')} model; the backbones are {known}")
        vision = {"image_size": 224, "patch_size": 14, "hidden_size": 1408} | config["vision_config"]  # BLIP-2's own
        size, images = vision["image_size"], _image_settings(name, folder)
        return cls(
            name=name,
            revision=revision,
            trained=False,
            framing=Framing(size, images["resample"], tuple(images["image_mean"]), tuple(images["image_std"])),
            parameters=_count_parameters(config),
            features=(size // vision["patch_size"]) ** 2 * vision["hidden_size"],
            base=name,
            base_revision=revision,
            family=FAMILIES[architecture],
        )

    @classmethod
    def from_card(cls, name: str, revision: str, card: dict[str, Any]) -> Backboned:
        model = cls.untrained(*resolve_base(name, card["base"], card["base_revision"], card.get("base_digests")))
        return replace(
            model,
            name=name,
            revision=revision,
            trained=True,
            paper_prompt=card["paper_prompt"],
            trained_vision=card.get("training", {}).get("recipe", {}).get("train_vision", False),
        )

    @property
    def bases(self) -> dict[str, str]:
        return {self.base: self.base_revision}

    @property
    def eyes(self) -> str:
        return self.revision

    @property
    def heat_map(self) -> str:
        return self.family.heat_map

    @property
    def int8(self) -> bool:
        return self.family.int8

    @property
    def looks(self) -> tuple[Look, ...]:
        return self.family.looks

    def complete(self, settings: Settings) -> Settings:
        settings.refuse_foreign(self.name, self.kind)
        if settings.look and settings.look not in self.looks:
            raise UserError(f"look must be {' or '.join(self.looks)} for {self.name}, not {settings.look}")
        return replace(
            settings,
            max_steps=settings.max_steps or PASSES,
            beams=settings.beams or (PAPER_BEAMS if settings.paper else 1),
            look=settings.look or self.looks[0],
        )

    def card(self, paper: bool) -> dict[str, Any]:
        return {
            "base": self.base,
            "base_revision": self.base_revision,
            "base_digests": compute_base_digests(self.base, self.base_revision),
            "paper_prompt": self._prompt(paper),
        }

    def fetch(self, paper: bool) -> Weights:
        trained = hub.fetch_trained(self.name, self.revision) if self.trained else None
        if trained and self.trained_vision:
            _require_vision_tensors(trained)
        return Weights(hub.fetch(self.base, self.base_revision), trained, self.framing, self._prompt(paper))

    def explainer(self, settings: Settings) -> Explainer[Any]:
        from revise_vqatd.revise.recursion import Revise

        return Revise(pkgutil.resolve_name(self.family.backbone)(self.fetch(settings.paper), settings), settings)

    def learner(self, paper: bool, tuning: Tuning) -> Learner:
        backbone = pkgutil.resolve_name(self.family.backbone)
        return pkgutil.resolve_name(self.family.learner)(backbone, self.fetch(paper), tuning)

    def _prompt(self, paper: bool) -> bool:
        return paper if self.paper_prompt is None else self.paper_prompt


def _require_vision_tensors(trained_file: Path) -> None:
    try:
        with safe_open(trained_file, "numpy") as file:
            names = file.keys()
    except SafetensorError as error:
        raise UserError(f"{trained_file} is damaged: {error}") from error
    if not any("vision_model." in name for name in names):
        raise UserError(f"{trained_file} lacks the tensors of vision_model, but was trained with train_vision: true")


def _image_settings(name: str, folder: Path) -> dict[str, Any]:
    if (folder / "preprocessor_config.json").exists():
        return hub.read_json(name, folder / "preprocessor_config.json")
    return hub.read_json(name, folder / "processor_config.json")["image_processor"]


def _count_parameters(config: dict[str, Any]) -> int:
    text = config["text_config"]
    layers = text.get("num_hidden_layers") or 2 * text.get("num_layers", 24)
    return 12 * layers * (text.get("hidden_size") or text.get("d_model", 2048)) ** 2
