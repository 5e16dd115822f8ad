"""A VQA-TD model by name: what its folder says, and how to load it. Finding one imports no torch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from PIL import Image
from pydantic import ValidationError

from revise_vqatd.data import hub
from revise_vqatd.data.bases import compute_base_digests, resolve_base
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.records import Framing, Settings, Tuning, Weights
from revise_vqatd.vqatd.design import DETR_STRIDE, Design
from revise_vqatd.vqatd.steps import MOST_STEPS

if TYPE_CHECKING:
    from revise_vqatd.interfaces import Explainer, Learner

PAPER_SOLVER_STEPS = 50
ANCESTRAL_STEPS = 1000
SHAPE = {"text", "vision", "slots", "slot_width", "patch", "layers", "width", "heads"}
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class VqaTd(ModelRef):
    kind: ClassVar = "vqatd"

    design: Design
    text_revision: str
    vision_revision: str
    vision_width: int
    max_steps: int
    """Enough for 99% of the chains that it was trained on."""

    @classmethod
    def untrained(
        cls, design: Design, image_size: int, max_steps: int, revisions: tuple[str | None, str | None] = (None, None)
    ) -> VqaTd:
        """Pretrained T5 and DETR, with nothing between them yet."""
        design = design.model_copy(update={"text": hub.locate(design.text), "vision": hub.locate(design.vision)})
        pinned = zip((design.text, design.vision), revisions, strict=True)
        found = [hub.latest_revision(n) if hub.is_folder(n) or not revision else revision for n, revision in pinned]
        text, vision = (
            _config(*asked) for asked in zip((design.text, design.vision), found, ("t5", "detr"), strict=True)
        )
        parameters = 24 * text["num_layers"] * text["d_model"] ** 2 + 18 * design.layers * design.width**2
        model = cls(
            name=design.text,
            revision=found[0],
            trained=False,
            framing=Framing(image_size, Image.Resampling.BILINEAR.value, *IMAGENET),
            parameters=parameters,
            features=0,
            design=design,
            text_revision=found[0],
            vision_revision=found[1],
            vision_width=vision["d_model"],
            max_steps=max_steps,
        )
        return model.at_size(image_size)

    @classmethod
    def from_card(cls, name: str, revision: str, card: dict[str, Any]) -> VqaTd:
        (text, text_revision), (vision, vision_revision) = (
            resolve_base(name, card["design"][base], card[f"{base}_revision"], card.get(f"{base}_digests"))
            for base in ("text", "vision")
        )
        design = Design(**card["design"] | {"text": text, "vision": vision})
        model = cls.untrained(design, card["image_size"], card["max_steps"], (text_revision, vision_revision))
        return replace(model, name=name, revision=revision, trained=True)

    def redesigned(self, design: Design, max_steps: int) -> VqaTd:
        """To be trained further, with those keys that a recipe sets."""
        changed = design.model_dump(exclude_unset=True)
        for key in changed.keys() & SHAPE:
            if (hub.locate(new) if isinstance(new := changed[key], str) else new) != (old := getattr(self.design, key)):
                raise UserError(f"{self.name} has {key} {old}, and the recipe's design cannot change that to {new}")
        try:
            design = Design(**self.design.model_dump() | {key: changed[key] for key in changed.keys() - SHAPE})
        except ValidationError as error:
            raise UserError(f"the recipe's design does not fit {self.name}: {error.errors()[0]['msg']}") from None
        return replace(self, design=design, max_steps=max(self.max_steps, max_steps))

    def at_size(self, size: int) -> VqaTd:
        features = (size // DETR_STRIDE) ** 2 * self.vision_width
        return replace(self, framing=replace(self.framing, size=size), features=features)

    @property
    def bases(self) -> dict[str, str]:
        return {self.design.text: self.text_revision, self.design.vision: self.vision_revision}

    @property
    def eyes(self) -> str:
        return f"{self.vision_revision} {self.framing.size}"

    @property
    def int8(self) -> bool:
        return True

    @property
    def heat_map(self) -> str:
        return "Attention of the question's words to the picture, the same for the whole chain"

    def card(self, paper: bool) -> dict[str, Any]:
        pinned = {"text_revision": self.text_revision, "vision_revision": self.vision_revision}
        return {
            "design": self.design.model_dump(),
            **pinned,
            "text_digests": compute_base_digests(self.design.text, self.text_revision),
            "vision_digests": compute_base_digests(self.design.vision, self.vision_revision),
            "image_size": self.framing.size,
            "max_steps": self.max_steps,
        }

    def complete(self, settings: Settings) -> Settings:
        settings.refuse_foreign(self.name, self.kind)
        if (settings.max_steps or 0) > MOST_STEPS:
            raise UserError(f"max-steps must be at most {MOST_STEPS} for VQA-TD, not {settings.max_steps}")
        sampler = settings.sampler or ("dpm" if self.design.diffuses else "none")
        if sampler != "none" and not self.design.diffuses:
            raise UserError(f"{self.name} was trained with no diffusion, so sampler must be none")
        usual = PAPER_SOLVER_STEPS if settings.paper else self.design.solver_steps
        return replace(
            settings,
            max_steps=settings.max_steps or self.max_steps,
            beams=settings.beams or 1,
            sampler=sampler,
            solver_steps=settings.solver_steps or (ANCESTRAL_STEPS if sampler == "ancestral" else usual),
            guidance=self.design.guidance if settings.guidance is None else settings.guidance,
            chains=settings.chains or 1,
        )

    def fetch(self, paper: bool) -> Weights:
        text, vision = (hub.fetch(*base) for base in self.bases.items())
        trained = hub.fetch_trained(self.name, self.revision) if self.trained else None
        return Weights(text, trained, self.framing, paper, vision)

    def explainer(self, settings: Settings) -> Explainer[Any]:
        from revise_vqatd.vqatd.chain import Chains
        from revise_vqatd.vqatd.reasoner import Reasoner

        return Chains(Reasoner(self.fetch(settings.paper), self.design, settings), settings)

    def learner(self, paper: bool, tuning: Tuning) -> Learner:
        from revise_vqatd.vqatd import learners

        kind = learners.DenoiserLearner if tuning.part == "denoiser" else learners.AutoencoderLearner
        return kind(self.fetch(paper), self.design, tuning)


def _config(name: str, revision: str, model_type: str) -> dict[str, Any]:
    config = hub.read_json(name, hub.fetch(name, revision, hub.SETTINGS) / "config.json")
    if config.get("model_type") != model_type:
        raise UserError(f"{name} is a {config.get('model_type')} model, where VQA-TD needs a {model_type}")
    return config
