import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DetrModel, T5ForConditionalGeneration

from revise_vqatd.decoding import t5
from revise_vqatd.records import Framing
from revise_vqatd.vqatd import steps
from revise_vqatd.vqatd.detr import Detr
from revise_vqatd.vqatd.fusion import Fusion
from revise_vqatd.vqatd.latents import Whitening
from tests.support.swatches import swatch


@pytest.mark.parametrize(
    "expected",
    [
        ["Look at sample A.", "Is it north?", "Yes!"],
        ["St. Paul is near Washington, D.C. in no sense.", "It weighs 2.5 kg, e.g. a cat."],
        ["Heat went from each cake . . . the surroundings."],
        ["the image shows a dog"],
    ],
)
def test_steps_are_sentences(expected):
    assert steps.split(" ".join(expected)) == steps.split("\n\n".join(expected)) == expected


@given(st.text("aB.?! \n", max_size=60))
def test_splitting_loses_only_white_space(text):
    assert "".join("".join(steps.split(text)).split()) == "".join(text.split())


def test_packed_t5_equals_transformers(swatches):
    model = T5ForConditionalGeneration.from_pretrained(swatches.recipe.design.text).eval()
    torch.manual_seed(0)
    sources, targets = ([torch.randint(2, 50, (n,)) for n in lengths] for lengths in ((3, 40, 9), (12, 1, 35)))
    memory = t5.encode(model.encoder, model.shared(torch.cat(sources)), [3, 40, 9])
    hidden = t5.decode(model.decoder, model.shared(torch.cat(targets)), [12, 1, 35], memory, [3, 40, 9], None)
    plain = [
        model(source[None], decoder_input_ids=target[None]).logits[0]
        for source, target in zip(sources, targets, strict=True)
    ]
    torch.testing.assert_close(model.lm_head(hidden), torch.cat(plain), atol=1e-4, rtol=1e-4)


def test_detr_gives_the_features_of_transformers_encoder(swatches, tmp_path):
    folder, picture = tmp_path.joinpath(swatches.recipe.design.vision), swatch(0)
    ours = Detr.load(folder, Framing(64, 2, (0, 0, 0), (1, 1, 1)))([picture.tobytes()])
    pixels = torch.tensor(list(picture.tobytes())).view(1, 64, 64, 3).permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(
        ours, DetrModel.from_pretrained(folder)(pixels).encoder_last_hidden_state, atol=1e-4, rtol=1e-4
    )


def test_without_a_picture_the_fusion_leaves_the_words_alone():
    words = torch.randn(2, 5, 8)
    fused, _, attention = Fusion(4, 8)(words, torch.randn(2, 16, 4), torch.tensor([1.0, 0.0]))
    assert torch.equal(fused[1], words[1])
    assert not torch.allclose(fused[0], words[0])
    torch.testing.assert_close(attention.sum(2), torch.ones(2, 5))


@pytest.mark.parametrize("samples", [2, 20, 2000])
def test_whitening_keeps_unseen_vectors_near_unit_size_however_few_it_was_fitted_on(samples):
    torch.manual_seed(0)
    whitening, scales = Whitening(64), torch.logspace(-1, 1, 64)
    whitening.fit(torch.randn(samples, 64) * scales + 5)
    assert 0.5 < whitening(torch.randn(100, 64) * scales + 5).std() < 2
