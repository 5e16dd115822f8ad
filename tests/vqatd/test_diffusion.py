"""The noising, the guidance and the samplers, against values worked out by hand."""

import math

import pytest
import torch

from revise_vqatd.vqatd.denoiser import CURRENT, PARTS, Denoiser, Place, situate
from revise_vqatd.vqatd.design import Design
from revise_vqatd.vqatd.diffusion import CLEAN, GROUP, LAST, Diffusion, Sampling

LINEAR = Design(schedule="linear", prediction="epsilon", signal=1)
PREDICTIONS = ["epsilon", "v_prediction", "sample"]
NOWHERE = Place(torch.zeros(1), torch.zeros(1))


def alpha_bar(time):
    return math.prod(1 - (1e-4 + (0.02 - 1e-4) * step / 999) for step in range(time + 1))


def ideal(design, mean, spread):
    """The best possible network for latents that are normal, with this mean and standard deviation."""
    kept_at, signal = torch.tensor([*map(alpha_bar, range(1000)), 1.0]), design.signal

    def network(scaled, times, _):
        kept = kept_at[times[:, GROUP], None].clamp(max=1 - 1e-6)
        noised, variance = scaled * (kept * signal**2 + 1 - kept).sqrt(), (signal * spread) ** 2
        gain = kept.sqrt() * variance / (kept * variance + 1 - kept)
        clean = signal * mean + gain * (noised - kept.sqrt() * signal * mean)
        noise = (noised - kept.sqrt() * clean) / (1 - kept).sqrt()
        velocity = kept.sqrt() * noise - (1 - kept).sqrt() * clean
        prediction = {"epsilon": noise, "v_prediction": velocity, "sample": clean / signal}[design.prediction]
        return prediction, -torch.ones_like(noise)

    return network


def generators(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def test_noising_is_equation_3_with_a_time_for_each_of_f_and_the_two_steps():
    noised = Diffusion(LINEAR).add_noise(
        torch.full((1, PARTS, 1), 2.0), torch.ones(1, PARTS, 1), torch.tensor([[99, CLEAN, 600]])
    )
    f, current = (2 * math.sqrt(alpha_bar(time)) + math.sqrt(1 - alpha_bar(time)) for time in (99, 600))
    assert noised.flatten().tolist() == pytest.approx([f, f, f, 2, current], rel=1e-4)


def test_guidance_is_equation_8():
    def network(parts, times, _):
        """Every part's prediction is the sum of the whole sample, plus its times in thousands."""
        return (parts.sum() + times.sum() / 1000).expand_as(parts), torch.zeros_like(parts)

    sample, noise = torch.tensor([1.0, 2, 3, 4, 5]).view(1, -1, 1), torch.full((1, PARTS, 1), 10.0)
    guided, _ = Diffusion(LINEAR).guide(network, sample, torch.tensor([[100, 100, 100]]), NOWHERE, noise, scale=2)
    joint, f_alone, r_alone = 15 + 0.3, 6 + 20 + (100 + 2 * LAST) / 1000, 30 + 9 + (LAST + 200) / 1000
    assert guided.flatten().tolist() == pytest.approx([3 * joint - 2 * f_alone] * 3 + [3 * joint - 2 * r_alone] * 2)


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_the_loss_is_zero_for_a_network_that_knows_the_answer(prediction):
    design, clean = (
        Design(schedule="linear", prediction=prediction, signal=0.5, joint=0.5),
        torch.full((64, PARTS, 4), 1.5),
    )
    torch.manual_seed(0)
    assert Diffusion(design).loss(ideal(design, 1.5, 0), clean, NOWHERE).max() < 1e-3
    assert Diffusion(design).loss(ideal(design, 0.5, 0), clean, NOWHERE).mean() > 0.05


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_dpm_solver_follows_the_exact_flow_from_noise_to_a_normal(prediction):
    design, known = Design(schedule="linear", prediction=prediction, signal=0.5), torch.ones(1, PARTS, 16)
    drawn = Diffusion(design).sample(ideal(design, 3, 2), known, NOWHERE, generators(5), Sampling("dpm", 200, 0))
    noise, kept = torch.randn(PARTS, 16, generator=generators(5)[0])[CURRENT], alpha_bar(LAST)
    assert drawn[0, CURRENT].tolist() == pytest.approx((3 + 2 * (noise - math.sqrt(kept) * 1.5)).tolist(), abs=0.04)
    assert torch.equal(drawn[:, :CURRENT], known[:, :CURRENT])


def test_the_ancestral_sampler_is_algorithm_2_with_the_mean_of_equation_6():
    network, everything = ideal(LINEAR, 3, 2), slice(PARTS)
    how = Sampling("ancestral", 1000, 0)
    drawn = Diffusion(LINEAR).sample(network, torch.zeros(1, PARTS, 4), NOWHERE, generators(1), how, everything)
    [source], kept = generators(1), [*map(alpha_bar, range(1000)), 1.0]
    sample = torch.randn(1, PARTS, 4, generator=source)
    for time in reversed(range(1000)):
        beta, (noise, _) = 1 - kept[time] / kept[time - 1], network(sample, torch.full((1, 3), time), None)
        sample = (sample - beta / math.sqrt(1 - kept[time]) * noise) / math.sqrt(1 - beta)
        sample += math.sqrt(beta * (1 - kept[time - 1]) / (1 - kept[time])) * torch.randn(1, PARTS, 4, generator=source)
    assert drawn.flatten().tolist() == pytest.approx(sample.flatten().tolist(), abs=5e-3)


@pytest.mark.parametrize("sampler", ["dpm", "ancestral"])
def test_a_row_draws_the_same_latent_in_any_batch(sampler):
    def draw(*seeds):
        known, how = torch.zeros(len(seeds), PARTS, 4), Sampling(sampler, 5, 1.5)
        return Diffusion(LINEAR).sample(network, known, NOWHERE, generators(*seeds), how)

    network = ideal(LINEAR, 3, 2)
    assert torch.equal(draw(7, 8, 9)[1], draw(8)[0])


def test_a_new_denoiser_predicts_zero_for_the_noise_and_for_the_variance():
    design = Design(slots=4, slot_width=4, width=8, heads=2, layers=2)
    sample, place = situate([(torch.randn(3, 16), torch.randn(count, 16), torch.randn(16)) for count in (0, 3)])
    prediction, variance = Denoiser(design)(sample, torch.tensor([[CLEAN, CLEAN, 500]] * 2), place)
    assert prediction.shape == variance.shape == sample.shape
    assert not prediction.any()
    assert not variance.any()
