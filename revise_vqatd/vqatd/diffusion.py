"""Internal diffusion: Algorithm 1's loss, Eq. 8's guidance, and the two samplers. Schedules come from diffusers.

Where the paper's algorithms slip, Eq. 3 and Eq. 6 are followed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from diffusers.schedulers.scheduling_dpmsolver_multistep import DPMSolverMultistepScheduler
from torch import Tensor

from revise_vqatd.decoding.transfers import send
from revise_vqatd.records import Sampler
from revise_vqatd.vqatd.denoiser import CURRENT, PARTS, SUMMARY_PARTS, Place
from revise_vqatd.vqatd.design import Design

TIMES = 1000
CLEAN, LAST = -1, TIMES - 1
GROUP = [0] * SUMMARY_PARTS + [1, 2]
"""Which of a sample's three times each of its parts has."""

Network = Callable[[Tensor, Tensor, Place], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Sampling:
    sampler: Sampler
    steps: int
    guidance: float
    temperature: float = 1.0


class Diffusion:
    """Samples are [row, part, latent]. Callers give and get latents of unit size; `signal` is applied here."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self._schedule: dict[str, Any] = {
            "num_train_timesteps": TIMES,
            "beta_schedule": "squaredcos_cap_v2" if design.schedule == "cosine" else "linear",
            "prediction_type": design.prediction,
        }
        # With one more entry, so that CLEAN indexes a 1.
        self.alpha_bar = torch.cat([DDPMScheduler(**self._schedule).alphas_cumprod, torch.ones(1)])

    def add_noise(self, clean: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        """Eq. 3, and lines 5 and 6 of Algorithm 1."""
        kept = self._kept(times)
        return kept.sqrt() * self.design.signal * clean + (1 - kept).sqrt() * noise

    def loss(self, network: Network, clean: Tensor, place: Place) -> Tensor:
        """Algorithm 1 and Eq. 16, for each row. Eq. 8 needs f and r at different times, so each draws its own."""
        times, noise = self._draw_times(len(clean)).to(clean.device), torch.randn_like(clean)
        noised = self.add_noise(clean, noise, times)
        prediction, variance = self._predict(network, noised, times, place)
        signal, kept = self.design.signal * clean, self._kept(times)
        if self.design.prediction == "sample":
            error = (prediction - signal) / self.design.signal
            missed = prediction - signal
        elif self.design.prediction == "epsilon":
            error = prediction - noise
            missed = error * ((1 - kept) / kept).sqrt()
        else:
            error = prediction - (kept.sqrt() * noise - (1 - kept).sqrt() * signal)
            missed = error * (1 - kept).sqrt()
        losses = (error.square() + self._divergence(missed.detach(), variance, times)).mean(2)
        noisy = times[:, GROUP] != CLEAN
        return (losses * noisy).sum(1) / noisy.sum(1)

    def guide(
        self, network: Network, noised: Tensor, times: Tensor, place: Place, noise: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Eq. 8: (1 + s) times the joint prediction, less s times those for f and for r with the other as `noise`."""
        joint, variance = self._predict(network, noised, times, place)
        if not scale:
            return joint, variance
        marginal, is_f = joint, torch.arange(PARTS, device=noised.device)[:, None] < SUMMARY_PARTS
        for lost, its_times in ((is_f, slice(1)), (~is_f, slice(1, 3))):
            if lost is is_f or (times[:, 0] != CLEAN).any():  # An f that is held clean needs no prediction.
                blind = times.clone()
                blind[:, its_times] = LAST
                alone, _ = self._predict(network, torch.where(lost, noise, noised), blind, place)
                marginal = torch.where(lost, marginal, alone)
        return (1 + scale) * joint - scale * marginal, variance

    def sample(
        self,
        network: Network,
        known: Tensor,
        place: Place,
        generators: Sequence[torch.Generator],
        how: Sampling,
        free: slice = slice(CURRENT, PARTS),
    ) -> Tensor:
        """Draws the `free` parts, and holds the others as they are `known`. With every part free, it is Algorithm 2.

        Each row's noise comes from its own generator, on the CPU, so that it depends on neither batch nor device.
        """
        noise = torch.stack([torch.randn(known.shape[1:], generator=own) for own in generators]).to(known.device)
        ancestral = how.sampler == "ancestral"
        scheduler: Any = (
            DDPMScheduler(
                **self._schedule, timestep_spacing="linspace", variance_type="learned_range", clip_sample=False
            )
            if ancestral
            else DPMSolverMultistepScheduler(**self._schedule, timestep_spacing="linspace")
        )
        scheduler.set_timesteps(how.steps)
        noised = self.design.signal * known.float()
        noised[:, free] = noise[:, free] * (1 if ancestral else how.temperature)
        times = torch.full((len(known), 3), CLEAN, device=known.device)
        for time in scheduler.timesteps:
            times[:, GROUP[free]] = int(time)
            prediction, variance = self.guide(network, noised, times, place, noise, how.guidance)
            output = (
                torch.cat([prediction[:, free], variance[:, free].clamp(-1, 1)], 1)
                if ancestral
                else prediction[:, free]
            )
            noised[:, free] = scheduler.step(output, time, noised[:, free], list(generators)).prev_sample
        return noised / self.design.signal

    def _predict(self, network: Network, noised: Tensor, times: Tensor, place: Place) -> tuple[Tensor, Tensor]:
        """The network meets and gives numbers of unit size at every time."""
        kept, signal = self._kept(times), self.design.signal
        prediction, variance = network(noised / (kept * signal**2 + 1 - kept).sqrt(), times, place)
        return prediction * (signal if self.design.prediction == "sample" else 1), variance

    def _draw_times(self, rows: int) -> Tensor:
        """Mostly as in answering, where only R_i is noisy. The `joint` rest either lose f, or noise all three."""
        times, kind = torch.randint(TIMES, (rows, 3)), torch.rand(rows) / max(self.design.joint, 1e-9)
        times[:, 0] = torch.where(kind < 0.5, LAST, torch.where(kind < 1, times[:, 0], CLEAN))
        times[:, 1] = torch.where((kind >= 0.5) & (kind < 1), times[:, 2], CLEAN)
        return times

    def _divergence(self, missed: Tensor, variance: Tensor, times: Tensor) -> Tensor:
        """What trains Eq. 5's variance: the KL from the true posterior, if the clean sample is `missed` by so much."""
        kept, before = self._kept(times.clamp(min=1)), self._kept(times.clamp(min=1) - 1)
        beta = 1 - kept / before
        least = (beta * (1 - before) / (1 - kept)).log()
        chosen = torch.lerp(least, beta.log(), (variance + 1) / 2)
        off = missed * before.sqrt() * beta / (1 - kept)
        return (chosen - least + (least.exp() + off.square()) / chosen.exp() - 1) / 2

    def _kept(self, times: Tensor) -> Tensor:
        """ᾱ, as [row, part, 1]."""
        return send(self.alpha_bar, times.device)[times[:, send(GROUP, times.device)], None]
