"""What a model offers for explaining and for training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from revise_vqatd.records import (
    Example,
    Framing,
    Kind,
    Look,
    Picture,
    Question,
    Result,
    Settings,
    Step,
    Tuning,
    Weights,
)

if TYPE_CHECKING:
    from torch import Tensor, device, nn

OnStep = Callable[[Step], None]
"""Is told each of a result's steps, as soon as it is final."""


class Explainer[Scene](Protocol):
    """Each method is written for one picture or question. The engine runs many at once, and their calls batch."""

    places: int
    """How many questions to run at once."""

    async def warm_up(self) -> None:
        """Runs once, before anything else."""

    async def see(self, picture: Picture | None) -> Scene:
        """All the work on a picture that its questions can share."""

    async def propose(self, scene: Scene, number: int) -> Question:
        """The model's own question about a picture. Each `number`, from 0, gives a different one."""

    async def explain(self, scene: Scene, question: Question, on_step: OnStep) -> Result: ...


class Learner(Protocol):
    """A torch module that knows nothing of distribution. Its parameters that require a gradient are trained."""

    def forward(self, examples: Sequence[Example]) -> Tensor:
        """The loss of each example."""

    def is_truncated(self, example: Example) -> bool:
        """Whether a length limit cuts what is taught of the example. No end token is taught at a cut."""

    def paces(self) -> dict[str, float]:
        """What the learning rate is multiplied by for some tensors, by name."""

    def freeze(self, pixels: Sequence[bytes]) -> list[bytes]:
        """The work of the frozen parts on some pictures, to be stored in place of their pixels."""

    def export(self, folder: Path) -> None:
        """Writes what a model folder needs besides the trained tensors."""

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...

    def to(self, target: device) -> Self: ...

    def eval(self) -> Self: ...


@dataclass(frozen=True)
class ModelRef(ABC):
    """One exact model of either kind, without its weights. It is found once, and sent to every worker."""

    kind: ClassVar[Kind]

    name: str
    revision: str
    trained: bool
    """Whether it is a folder of ours, whose tensors go over those of its `bases`."""
    framing: Framing
    parameters: int
    """A rough count, for sizing the work."""
    features: int
    """How many numbers the vision encoder gives for a picture."""

    @property
    @abstractmethod
    def bases(self) -> dict[str, str]:
        """The revision of each pretrained model that it is built on."""

    @property
    @abstractmethod
    def eyes(self) -> str:
        """The same for two models only if they give the same features for a picture."""

    @property
    @abstractmethod
    def heat_map(self) -> str:
        """What a step's `attention` is, in words for a caption."""

    @property
    def int8(self) -> bool:
        """Whether int8 has been measured to keep its quality."""
        return False

    @property
    def looks(self) -> tuple[Look, ...]:
        """The ways in which it can look at a picture again. The first is the default."""
        return ()

    @abstractmethod
    def complete(self, settings: Settings) -> Settings:
        """Fills in the model's defaults. Precision is settled later, where the device is known."""

    @abstractmethod
    def card(self, paper: bool) -> dict[str, Any]:
        """What a folder that was trained from this model records, so that it can be found again."""

    @abstractmethod
    def fetch(self, paper: bool) -> Weights: ...

    @abstractmethod
    def explainer(self, settings: Settings) -> Explainer[Any]: ...

    @abstractmethod
    def learner(self, paper: bool, tuning: Tuning) -> Learner: ...
