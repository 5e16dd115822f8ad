"""The shape of a VQA-TD model, as a recipe gives it and its folder stores it. It imports no torch."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

DETR_STRIDE = 32


class Design(BaseModel):
    """The defaults are those of the CPU recipe."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    text: str = "google/flan-t5-small"
    vision: str = "facebook/detr-resnet-50"

    slots: int = Field(default=2, ge=1)
    slot_width: int = Field(default=256, ge=4)
    """A step's latent is `slots` vectors of this width."""
    latent_noise: float = Field(default=0.9, ge=0, lt=1)
    """The most noise that the decoder learns to read a latent through, as a share of its norm."""
    latent_dropout: float = Field(default=0.3, ge=0, le=1)
    """The share of chains that the decoder learns to write with no latents. At 1, the model has no diffusion."""

    patch: int = Field(default=2, ge=1)
    """Slots in one token of the denoiser."""
    layers: int = Field(default=4, ge=1)
    width: int = Field(default=512, ge=4, multiple_of=2)
    heads: int = Field(default=8, ge=1)
    prediction: Literal["epsilon", "v_prediction", "sample"] = "sample"
    schedule: Literal["cosine", "linear"] = "cosine"
    signal: float = Field(default=0.25, gt=0, le=1)
    """Latents are scaled by this before noise is added. Wide latents show through noise that would hide a pixel."""
    joint: float = Field(default=0.1, ge=0, le=1)
    """The share of examples in which f and R_(i-1) are noised too, each to a time of its own."""

    solver_steps: int = Field(default=1, ge=1, le=1000)
    guidance: float = Field(default=1.0, ge=0)
    temperature: float = Field(default=0.5, ge=0)
    """Scales the noise that DPM-Solver starts from. Below 1, chains keep nearer to the likeliest."""

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.slots % self.patch:
            raise ValueError("slots must be a multiple of patch")
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        if self.prediction == "epsilon" and self.schedule == "cosine":
            raise ValueError("prediction: epsilon needs schedule: linear, since the cosine ends in pure noise")
        return self

    @property
    def diffuses(self) -> bool:
        return self.latent_dropout < 1

    @property
    def latent(self) -> int:
        """How many numbers a step's latent holds."""
        return self.slots * self.slot_width
