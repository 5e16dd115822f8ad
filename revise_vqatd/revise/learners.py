"""Eq. 3 and 8: each backbone as a module whose output is the loss of "answer because explanation".

The language model stays frozen. A learner holds its base model's parts under their own names, so that the trained
tensors load back by name.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, Blip2ForConditionalGeneration, Idefics3ForConditionalGeneration

from revise_vqatd.data import hub
from revise_vqatd.decoding.decoder import VISUAL
from revise_vqatd.decoding.loading import Pixels, Tokenizer, load_model
from revise_vqatd.decoding.precision import dtype_of
from revise_vqatd.decoding.t5 import pad
from revise_vqatd.decoding.vision import quantise_vision
from revise_vqatd.records import Example, Tuning, Weights
from revise_vqatd.revise import blip2
from revise_vqatd.revise.backbone import PAPER_PROMPT, question_text
from revise_vqatd.revise.chat import Chat

IGNORED = -100
EXPLANATION_TOKENS = 256
"""A longer gold explanation is cut, so that one row cannot exhaust the device. No end token is taught at the cut."""


class _Learner(nn.Module):
    """What both backbones share: a vision encoder that is trained, frozen, or replaced by its stored features."""

    def __init__(self, model: Any, vision: nn.Module, weights: Weights, tuning: Tuning) -> None:
        super().__init__()
        self.weights, self.tuning, self._pixels = weights, tuning, Pixels(weights.framing)
        vision.requires_grad_(tuning.train_vision)
        if tuning.activation_checkpointing:
            model.activation_checkpointing_enable()
            model.disable_input_require_grads()

    def see(self, pixels: Sequence[bytes]) -> Tensor:
        """F_I, as [picture, patch, width]."""
        raise NotImplementedError

    def paces(self) -> dict[str, float]:
        return {}

    def freeze(self, pixels: Sequence[bytes]) -> list[bytes]:
        dtype = torch.float32 if self.tuning.precision == "fp32" else torch.bfloat16
        return [safetensors.torch.save({"features": row.to("cpu", dtype).contiguous()}) for row in self.see(pixels)]

    def export(self, folder: Path) -> None:
        pass

    def features(self, examples: Sequence[Example], like: Tensor, shape: tuple[int, int]) -> Tensor:
        """Of every view, in order. Where there is none, a blank stands in: under ZeRO all workers run all layers."""
        views = [view for example in examples for view in example.views]
        if not self.tuning.cached:
            return self.see(views or [bytes(3 * self._pixels.size**2)])
        return torch.stack([safetensors.torch.load(v)["features"] for v in views] or [torch.zeros(shape)]).to(like)


def _get_explanation_labels(tokens: list[int], eos: int) -> list[int]:
    return [*tokens, eos] if len(tokens) <= EXPLANATION_TOKENS else tokens[:EXPLANATION_TOKENS]


def _mean_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """For each row of `labels` [example, token], from the logits of those that are not ignored."""
    taught = labels != IGNORED
    losses = nn.functional.cross_entropy(logits.float(), labels[taught], reduction="none")
    return losses.new_zeros(labels.shape).masked_scatter(taught, losses).sum(1) / taught.sum(1)


class SmolVLMLearner(_Learner):
    def __init__(self, _backbone: type, weights: Weights, tuning: Tuning) -> None:
        int8 = tuning.precision == "int8"
        model = load_model(Idefics3ForConditionalGeneration, weights, "auto" if int8 else dtype_of(tuning.precision))
        super().__init__(model, model.model.vision_model, weights, tuning)
        self.model, self.lm_head, self.chat = model.model, model.lm_head, Chat(weights, model.config)
        self.model.connector.requires_grad_(True)
        vision = model.config.vision_config
        self._shape = ((vision.image_size // vision.patch_size) ** 2, vision.hidden_size)
        if tuning.cached:
            del self.model.vision_model
        elif int8:
            quantise_vision(self.model.vision_model, {})

    def see(self, pixels: Sequence[bytes]) -> Tensor:
        vision = self.model.vision_model
        return vision(self._pixels(pixels, vision.embeddings.patch_embedding.weight)).last_hidden_state

    def forward(self, examples: Sequence[Example]) -> Tensor:
        like = self.lm_head.weight
        rows = [self._tokens(example) for example in examples]
        tokens, labels = (
            nn.utils.rnn.pad_sequence([torch.tensor(row[side]) for row in rows], True, fill).to(like.device)
            for side, fill in enumerate((0, IGNORED))
        )
        visual = self.model.connector(self.features(examples, like, self._shape))
        embeddings = self.model.text_model.embed_tokens(tokens.clamp(min=0))
        embeddings = embeddings.masked_scatter((tokens == VISUAL)[..., None], visual)
        # Padding is on the right, where causal attention hides it.
        hidden = self.model.text_model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
        return _mean_losses(self.lm_head(hidden[labels != IGNORED]), labels)

    def _tokens(self, example: Example) -> tuple[list[int], list[int]]:
        """The input, and the token that should follow each of its tokens.

        The model reads "Answer, because", as when it explains, but is taught "Answer.", as when it answers.
        """
        chat = self.chat
        prompt = [*chat.opening, *chat.picture * len(example.views), *chat.ask(example.question)]
        [answer], because = chat.answers([example.answer]), chat.because(example.answer, lead_in="")
        reason = _get_explanation_labels(chat.tokenizer(f" {example.explanation}"), chat.eos)
        between = [*answer, *[IGNORED] * len(because)][: len(because)]
        return [*prompt, *because, *reason[:-1]], [*[IGNORED] * (len(prompt) - 1), *between, *reason]

    def is_truncated(self, example: Example) -> bool:
        _, labels = self._tokens(example)
        return labels[-1] != self.chat.eos


class Blip2Learner(_Learner):
    def __init__(self, backbone: type[blip2.Blip2], weights: Weights, tuning: Tuning) -> None:
        model = load_model(Blip2ForConditionalGeneration, weights, dtype_of(tuning.precision))
        super().__init__(model, model.vision_model, weights, tuning)
        self.query_tokens, self.qformer = model.query_tokens.requires_grad_(True), model.qformer.requires_grad_(True)
        self.language_projection = model.language_projection.requires_grad_(True)
        self.backbone = backbone
        self.language_model, self.tokenizer = model.language_model, Tokenizer(weights.base)
        self._shape = (1, model.config.vision_config.hidden_size)
        if not tuning.cached:
            self.vision_model = model.vision_model
        blip2.first_stage(weights)  # If these cannot be had, better to know before training than after.

    def see(self, pixels: Sequence[bytes]) -> Tensor:
        return self.vision_model(self._pixels(pixels, self.language_projection.weight)).last_hidden_state

    def forward(self, examples: Sequence[Example]) -> Tensor:
        like, language = self.language_projection.weight, self.language_model
        features = self.features(examples, like, self._shape)
        visual = blip2.visual_tokens(self, features, self.query_tokens.expand(len(features), -1, -1))
        seen, space, prompts, replies = iter(visual), self.backbone.space, [], []
        visuals = [next(seen) if example.views else visual[0, :0] for example in examples]
        for example in examples:
            prompts.append(self.tokenizer(PAPER_PROMPT.format(question_text(example.question))))
            reason = _get_explanation_labels(self.tokenizer(space + example.explanation), language.config.eos_token_id)
            replies.append([*self.tokenizer(f"{space}{example.answer} because"), *reason])
        labels, taught = pad([torch.tensor(reply, device=like.device) for reply in replies])
        logits = self.backbone.logits(language, visuals, prompts, replies)
        return _mean_losses(logits, labels.masked_fill(~taught, IGNORED))

    def is_truncated(self, example: Example) -> bool:
        return len(self.tokenizer(self.backbone.space + example.explanation)) > EXPLANATION_TOKENS

    def export(self, folder: Path) -> None:
        source, words = blip2.first_stage(self.weights)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder / hub.FIRST_STAGE)
        safetensors.torch.save_file({blip2.WORD_EMBEDDINGS: words}, folder / hub.FIRST_STAGE / "words.safetensors")
