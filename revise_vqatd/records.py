"""The nouns: a question, a step, a result, and the settings that lead from one to the other."""

import datetime
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Number, Real
from pathlib import Path
from typing import Any, Literal, get_args

from revise_vqatd import cells
from revise_vqatd.errors import RowError, UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
MAX_QUESTION_CHARACTERS = 4_000
MAX_CHOICES = 64
MAX_BEAMS = 16
MAX_CHAINS = 32
MAX_SOLVER_STEPS = 1000
MAX_GUIDANCE = 100
MAX_LENGTH_PENALTY = 10

Stopped = Literal["confident", "repeated", "answered", "cycle", "limit"]
Precision = Literal["auto", "fp32", "bf16", "int8"]
Device = Literal["auto", "cpu", "cuda"]
Look = Literal["attended", "random", "explicit", "implicit"]
"""How a later pass looks again: which crop SmolVLM gets, or what BLIP-2's Q-Former hands on (Table 6)."""
Sampler = Literal["dpm", "ancestral", "none"]
"""How VQA-TD draws a step's latent: with DPM-Solver, with Algorithm 2's sampler, or not at all."""
Kind = Literal["revise", "vqatd"]
NAMES: dict[Kind, str] = {"revise": "ReVisE", "vqatd": "VQA-TD"}
ONLY_FOR: dict[Kind, tuple[str, ...]] = {
    "revise": ("look",),
    "vqatd": ("sampler", "solver_steps", "guidance", "chains"),
}
"""The settings that one kind of model has, and the other lacks."""
Part = Literal["autoencoder", "denoiser"]
"""What one stage of VQA-TD's training teaches."""
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright picture."""


@dataclass(frozen=True)
class Question:
    """All that a model may know about a row besides its picture. Gold columns have no place here."""

    text: str
    choices: tuple[str, ...] = ()
    """Converted as a table's cell is: numbers become text, and a string must be `a|b` or a serialized list."""
    hint: str = ""
    given_answer: str | None = None
    """An answer to explain, in place of finding one (Eq. 9)."""
    heat_maps: bool = False
    """Asks for them even where they cost extra work, as BLIP-2's Grad-CAM does."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", _parse_text("question", self.text))
        object.__setattr__(self, "choices", _parse_choices(self.choices))
        object.__setattr__(self, "hint", _parse_text("hint", self.hint))
        if not self.text.strip():
            raise RowError("empty question: there is nothing to answer")
        length = len(self.all_text)
        if length > MAX_QUESTION_CHARACTERS:
            raise RowError(
                f"question too long: {length:,} characters with its hint and choices; "
                f"the limit is {MAX_QUESTION_CHARACTERS:,}"
            )
        if len(self.choices) > MAX_CHOICES:
            raise RowError(f"too many choices: {len(self.choices)}; the limit is {MAX_CHOICES}")
        if not all(choice.strip() for choice in self.choices):
            raise RowError("empty choice: every choice needs some text")

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Question:
        """Reads `question`, `choices` and `hint`. No other column affects a prediction."""
        return cls(row.get("question", ""), row.get("choices", ()), row.get("hint", ""))

    @property
    def options(self) -> list[str]:
        """What the answer must be one of. Empty for a free answer."""
        return [self.given_answer] if self.given_answer else list(dict.fromkeys(self.choices))

    @property
    def all_text(self) -> str:
        return "".join([self.text, self.hint, *self.choices, self.given_answer or ""])


def _parse_text(name: str, value: Any) -> str:
    """Converts a scalar to text as a table's cell is converted. A null becomes the empty string."""
    value = _unwrap_numpy(value)
    if not isinstance(value, str | bytes | Number | datetime.date | datetime.time | None):
        raise RowError(f"bad {name}: expected text or a number, got {type(value).__name__}")
    try:
        text = cells.text(value) or ""
        text.encode()
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise RowError(f"bad {name}: not valid Unicode text ({error.reason})") from error
    return text


def _parse_choices(value: Any) -> tuple[str, ...]:
    value = _unwrap_numpy(value)
    if value is None or isinstance(value, str):
        try:
            value = cells.choices(value) or ()
        except ValueError as error:
            raise RowError(f"bad choices: {error}") from error
    if isinstance(value, bytes | Mapping) or not isinstance(value, Iterable):
        raise RowError(f"bad choices: expected a sequence of strings or numbers, got {type(value).__name__}")
    return tuple(_parse_text("choice", choice) for choice in value)


def _unwrap_numpy(value: Any) -> Any:
    """Converts a NumPy array or scalar to Python objects, without importing NumPy. A tuple becomes a list."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class Framing:
    """How a model wants its pictures: a square of `size` pixels, made with this Pillow filter, then normalised."""

    size: int
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Picture:
    """A picture as a model first sees it, with the file that closer looks are cut from."""

    pixels: bytes
    """RGB, row by row, in the model's framing."""
    original: bytes


@dataclass(frozen=True)
class Weights:
    """A model's files on this machine, and how it expects to be asked."""

    base: Path
    trained: Path | None
    """Tensors that replace some of the base model's."""
    framing: Framing
    paper_prompt: bool
    vision: Path | None = None
    """The vision encoder's files, where they are not the base model's."""


@dataclass(frozen=True)
class Step:
    """One pass of ReVisE, or one reasoning step of VQA-TD, of which only the last has an answer."""

    answer: str
    explanation: str
    probability: float
    """Of the answer in this step or, where it has none, of its average token."""
    box: Box | None = None
    """The part of the picture that this pass enlarged."""
    attention: tuple[float, ...] | None = None
    """Where the model looked: a square grid, row by row, that sums to 1."""
    truncated: bool = False
    """Whether a token limit ended this step's answer or explanation before the model did."""

    @property
    def caption(self) -> str:
        return f"{self.answer} ({self.probability:.2f}): {self.explanation}" if self.answer else self.explanation


@dataclass(frozen=True)
class Result:
    """A model's reply to one question."""

    question: str
    answer: str
    explanation: str
    confidence: float
    steps: tuple[Step, ...]
    stopped: Stopped
    truncated: bool = False
    """Whether a token limit, or a VQA-TD chain's step limit, ended the answer or explanation before the model did."""

    @property
    def sentence(self) -> str:
        """The reply as a person would say it. A chain's explanation is whole sentences."""
        if self.explanation[:1].isupper() or not self.explanation:
            return f"{self.answer.rstrip('.')}. {self.explanation}".strip()
        return f"{self.answer}, because {self.explanation}"

    def as_row(self) -> dict[str, Any]:
        """The columns of a result row."""
        return {**asdict(self), "steps": [asdict(step) for step in self.steps], "error": None}


@dataclass(frozen=True)
class Example:
    """What a model should reply to one question."""

    question: Question
    answer: str
    explanation: str
    views: tuple[bytes, ...]
    """The picture, and perhaps a crop of it: as pixels, or as features from `Learner.freeze`."""


@dataclass(frozen=True)
class Tuning:
    """The part of a recipe that concerns the model."""

    precision: Precision
    train_vision: bool
    activation_checkpointing: bool
    cached: bool
    """Whether examples come with features in place of pixels."""
    part: Part | None = None


@dataclass(frozen=True)
class Settings:
    """Every option that can change a result. `None` leaves the choice to the model."""

    max_steps: int | None = None
    beams: int | None = None
    precision: Precision = "auto"
    paper: bool = False
    look: Look | None = None
    length_penalty: float = 1.0
    sampler: Sampler | None = None
    solver_steps: int | None = None
    guidance: float | None = None
    chains: int | None = None
    heat_maps: bool = False
    look_seed: int = 0
    """Seeds the crops of `look="random"`, together with each row's image and question."""

    def __post_init__(self) -> None:
        _check_integer("max-steps", self.max_steps)
        _check_integer("beams", self.beams, MAX_BEAMS)
        _check_integer("solver-steps", self.solver_steps, MAX_SOLVER_STEPS)
        _check_integer("chains", self.chains, MAX_CHAINS)
        if self.guidance is not None and not (_is_finite(self.guidance) and 0 <= self.guidance <= MAX_GUIDANCE):
            raise UserError(f"guidance must be from 0 to {MAX_GUIDANCE}, not {self.guidance!r}")
        if not _is_finite(self.length_penalty):
            raise UserError(f"length-penalty must be a finite number, not {self.length_penalty!r}")
        _check_member("precision", self.precision, get_args(Precision))
        _check_member("paper", self.paper, (True, False))
        _check_member("heat-maps", self.heat_maps, (True, False))
        if self.look is not None:
            _check_member("look", self.look, get_args(Look))
        if self.sampler is not None:
            _check_member("sampler", self.sampler, get_args(Sampler))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Settings:
        """Like `Settings(**keywords)`, but an unknown keyword is a UserError that lists the valid ones."""
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in keywords if name not in names]:
            raise UserError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(names)}")
        return cls(**keywords)

    def check_effective(self, resolved: Settings) -> None:
        """Refuses a requested setting that has no effect under `resolved`, these settings with a model's defaults.

        It is for new requests only: a run that is resumed keeps the settings that it stored.
        """
        if self.length_penalty != 1 and resolved.beams == 1:
            raise UserError(f"length-penalty {self.length_penalty} has no effect with beams 1; set beams above 1")
        if abs(self.length_penalty) > MAX_LENGTH_PENALTY:
            limit = MAX_LENGTH_PENALTY
            raise UserError(f"length-penalty must be from -{limit} to {limit}, not {self.length_penalty}")
        if self.look is not None and resolved.max_steps == 1:
            raise UserError(f"look {self.look} has no effect with max-steps 1, which runs no second pass")
        if self.look_seed and self.look != "random":
            raise UserError(f"look-seed {self.look_seed} has no effect without look random")
        if resolved.sampler == "none":
            for name, neutral in (("solver_steps", None), ("guidance", 0), ("chains", 1)):
                if (value := getattr(self, name)) not in (None, neutral):
                    raise UserError(f"{name.replace('_', '-')} {value} has no effect with sampler none")

    def refuse_foreign(self, model: str, kind: Kind) -> None:
        for name in (name for other, names in ONLY_FOR.items() if other != kind for name in names):
            if getattr(self, name) is not None:
                raise UserError(f"{name.replace('_', '-')} does not apply to {model}, which is a {NAMES[kind]} model")


@dataclass(frozen=True)
class Placement:
    """Where a job runs. It never changes a result."""

    address: str | None = None
    """A Ray cluster, or None for an embedded one."""
    workers: int | None = None
    device: Device = "auto"

    def __post_init__(self) -> None:
        _check_integer("workers", self.workers)
        _check_member("device", self.device, get_args(Device))


def _check_integer(name: str, value: Any, maximum: int | None = None) -> None:
    """Accepts None, or an integer from 1 to `maximum`."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise UserError(f"{name} must be an integer, not {value!r}")
    if not 1 <= int(value) <= (maximum or math.inf):
        raise UserError(f"{name} must be {f'from 1 to {maximum}' if maximum else 'at least 1'}, not {value}")


def _check_member(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise UserError(f"{name} must be one of {', '.join(map(str, allowed))}, not {value!r}")


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
