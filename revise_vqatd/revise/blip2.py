"""BLIP-2, the paper's backbone. The explanation enters the Q-Former as extra queries."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import Blip2ForConditionalGeneration

from revise_vqatd.data import hub
from revise_vqatd.decoding.batching import Batched
from revise_vqatd.decoding.decoder import Decoder, Feed
from revise_vqatd.decoding.loading import Pixels, Tokenizer, load_model
from revise_vqatd.decoding.precision import best_device, dtype_of
from revise_vqatd.decoding.search import Search, generate, score, select_choice
from revise_vqatd.decoding.t5 import T5Decoder, encode, pad
from revise_vqatd.decoding.transfers import send
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.records import Picture, Question, Settings, Step, Weights
from revise_vqatd.revise.backbone import PAPER_PROMPT, Reply, question_text

FIRST_STAGE_MODEL = "Salesforce/blip2-itm-vit-g"
"""Generation checkpoints have no word embeddings in their Q-Former, so those come from here."""
WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"
MIN_TOKENS = 7
"""The authors' `min_length` of 8 counts the decoder's start token."""
MAX_TOKENS = 48
USUAL_TOKENS = 120
"""What a question's prompts hold in the cache. Its replies are, on average, half written."""
BECAUSE = re.compile(r"[\s,]*\bbecause\b\s*", re.IGNORECASE)


def first_stage(weights: Weights) -> tuple[Path, Tensor]:
    """The folder with BERT's tokenizer, and the Q-Former's word embeddings."""
    homes = [weights.trained.parent, weights.base] if weights.trained else [weights.base]
    folder = next((home / hub.FIRST_STAGE for home in homes if (home / hub.FIRST_STAGE).is_dir()), None)
    folder = folder or hub.fetch(FIRST_STAGE_MODEL, hub.latest_revision(FIRST_STAGE_MODEL))
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            if WORD_EMBEDDINGS in file.keys():  # noqa: SIM118
                return folder, file.get_tensor(WORD_EMBEDDINGS)
    raise UserError(f"no file in {folder} holds {WORD_EMBEDDINGS}")


def visual_tokens(model: Any, features: Tensor, queries: Tensor, mask: Tensor | None = None) -> Tensor:
    """Eq. 1 and 6: queries [row, query, width] attend to image features, and are projected for the language model."""
    states = model.qformer(query_embeds=queries, attention_mask=mask, encoder_hidden_states=features).last_hidden_state
    return model.language_projection(states.to(features.dtype))


def joined(language: Any, visuals: list[Tensor], texts: list[list[int]]) -> list[Tensor]:
    """Each row's visual tokens, then its text's embeddings. In one call: under ZeRO 3, all workers make the same."""
    tokens = send([token for text in texts for token in text], visuals[0].device)
    words = language.get_input_embeddings()(tokens).split([len(text) for text in texts])
    return [torch.cat(pair) for pair in zip(visuals, words, strict=True)]


class Blip2(ABC):
    """All of BLIP-2 but its language model. A scene is the image's features, or None without an image."""

    space = ""
    """What a reply begins with, for a tokenizer that does not add it."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        device = best_device()
        self.model = load_model(Blip2ForConditionalGeneration, weights, dtype_of(settings.precision)).to(device)
        if weights.trained:
            self.model.vision_model.to(dtype_of(settings.precision))
            self.model.language_projection.to(dtype_of(settings.precision))
        self.tokenizer, self._pixels = Tokenizer(weights.base), Pixels(weights.framing)
        self.decoder = self.make_decoder(self.model.language_model)
        self.places = self.decoder.reserve(USUAL_TOKENS + MAX_TOKENS * (settings.beams or 1) // 2, 16, 512)
        self._heat_maps = settings.heat_maps
        self._grad_cam: Batched[Any, tuple[float, ...]] = Batched(lambda asked: [self._weigh_patches(*asked[0])], 1)
        self._explicit = settings.look == "explicit"
        self._eos: int = self.model.config.text_config.eos_token_id
        self._search = Search(
            frozenset([self._eos]), MAX_TOKENS, MIN_TOKENS, settings.beams or 1, settings.length_penalty
        )
        self._encode = Batched.on(device, self._encode_images, budget=64)
        self._query = Batched(self._query_images, budget=self.places, waves=device.type == "cuda")
        if settings.max_steps != 1:
            folder, words = first_stage(weights)
            self._bert, self._words = Tokenizer(folder), words.to(self.model.query_tokens)

    @abstractmethod
    def make_decoder(self, language: Any) -> Decoder: ...

    @abstractmethod
    async def prompt(self, visual: Tensor | None, tokens: list[int]) -> Feed:
        """Eq. 2: the feed after which the language model writes its reply."""

    @staticmethod
    @abstractmethod
    def logits(language: Any, visuals: list[Tensor], prompts: list[list[int]], replies: list[list[int]]) -> Tensor:
        """[token, vocabulary] for each token of each reply, in one pass that can be differentiated."""

    def check_length(self, token_count: int) -> None:  # noqa: B027
        """Raises a RowError if the language model has fewer positions. T5's are relative, so it has no limit."""

    async def warm_up(self) -> None:  # noqa: B027
        """There is nothing to calibrate."""

    async def see(self, picture: Picture | None) -> Tensor | None:
        return await self._encode(picture.pixels) if picture else None

    async def answer(self, scene: Tensor | None, question: Question, earlier: Step | None = None) -> Reply:
        words = self._bert(earlier.explanation) if earlier else []
        again = partial(self.answer, scene, question)
        visual = None if scene is None else await self._query((scene, words))
        tokens = self.tokenizer(PAPER_PROMPT.format(question_text(question)))
        prompt = await self.prompt(visual, tokens)
        self.check_length(len(prompt.tokens) + MAX_TOKENS)
        reply = await (self._choose(prompt, question.options, again) if question.options else self._say(prompt, again))
        if scene is None or not (self._heat_maps or question.heat_maps):
            return reply

        async def explain() -> Step:
            step = await reply.explain()
            said = self.tokenizer(f"{self.space}{step.answer} because {step.explanation}")
            self.check_length(len(prompt.tokens) + len(said))
            return replace(step, attention=await self._grad_cam((scene, words, tokens, said)))

        return replace(reply, explain=explain)

    async def _say(self, prompt: Feed, again: Callable[[Step], Awaitable[Reply]]) -> Reply:
        best = await generate(self.decoder, prompt, self._search)
        answer, *rest = BECAUSE.split(self.tokenizer.decode(best.tokens), maxsplit=1)
        ends = (n for n in range(1, len(best.tokens) + 1) if self.tokenizer.decode(best.tokens[:n]).startswith(answer))
        probability = math.exp(sum(best.scores[: next(ends, None)]))
        step = Step(answer, "".join(rest), probability, truncated=best.is_truncated(self._search))

        async def written() -> Step:
            return step

        return Reply(replace(step, explanation=""), written, again)

    async def propose(self, scene: Tensor | None, number: int) -> Question:
        raise RowError("no question: BLIP-2 does not ask its own; pass --question")

    async def fit(self, scene: Tensor | None, question: Question) -> float:
        return 1.0

    async def _choose(self, prompt: Feed, options: list[str], again: Callable[[Step], Awaitable[Reply]]) -> Reply:
        starts = [self.tokenizer(f"{self.space}{option} because") for option in options]
        self.check_length(len(prompt.tokens) + max(map(len, starts)) + MAX_TOKENS)
        context = prompt.context
        if len(prompt.tokens) > 1:
            context = (await self.decoder.read([replace(prompt, tokens=prompt.tokens[:-1])]))[0].context
        assert context
        logprobs = await score(self.decoder, context, prompt.tokens[-1:], starts)
        answer, probability = select_choice(options, starts, logprobs)

        async def explain() -> Step:
            start = starts[options.index(answer)]
            search = replace(self._search, min_new_tokens=max(1, MIN_TOKENS - len(start)))
            best = await generate(self.decoder, Feed(context, [*prompt.tokens[-1:], *start]), search)
            return Step(answer, self.tokenizer.decode(best.tokens), probability, truncated=best.is_truncated(search))

        return Reply(Step(answer, "", probability), explain, again)

    def _weigh_patches(self, scene: Tensor, words: list[int], tokens: list[int], said: list[int]) -> tuple[float, ...]:
        """Grad-CAM, as in Figure 2: each patch's features, weighted by the reply's mean gradient in each channel."""
        with torch.inference_mode(False), torch.enable_grad():
            features = scene.clone().requires_grad_()
            [visual] = self._query_images([(features, words)])
            logits = self.logits(self.model.language_model, [visual], [tokens], [reply := [*said, self._eos]])
            loss = torch.nn.functional.cross_entropy(logits.float(), torch.tensor(reply, device=logits.device))
            [gradient] = torch.autograd.grad(-loss, features)
        heat = (scene[1:].float() @ gradient[1:].float().mean(0)).relu() + 1e-12  # The first token is no patch.
        return tuple((heat / heat.sum()).tolist())

    def _encode_images(self, images: list[bytes]) -> list[Tensor]:
        vision = self.model.vision_model
        return [row.clone() for row in vision(self._pixels(images, next(vision.parameters()))).last_hidden_state]

    def _query_images(self, looks: list[tuple[Tensor, list[int]]]) -> list[Tensor]:
        """Eq. 5 and 6. Padding is masked, so that a row does not depend on its batch."""
        learned = self.model.query_tokens[0]
        rows = [
            torch.cat([learned, self._words[send(words, learned.device)]]) if words else learned for _, words in looks
        ]
        tokens = visual_tokens(self.model, torch.stack([features for features, _ in looks]), *pad(rows))
        return [kept[: len(row if self._explicit else learned)] for kept, row in zip(tokens, rows, strict=True)]


class Blip2T5(Blip2):
    decoder: T5Decoder

    def __init__(self, weights: Weights, settings: Settings) -> None:
        super().__init__(weights, settings)
        self._read_prompts = Batched(self._encode_prompts, self.decoder.budget, lambda own: len(own[0]) + len(own[1]))

    def make_decoder(self, language: Any) -> T5Decoder:
        return T5Decoder(language)

    async def prompt(self, visual: Tensor | None, tokens: list[int]) -> Feed:
        seen = self.decoder.embed.get_parameter("weight")[:0] if visual is None else visual
        states = await self._read_prompts((seen, [*tokens, self._eos]))
        return Feed(await self.decoder.remember(states), [self.decoder.start])

    @staticmethod
    def logits(language: Any, visuals: list[Tensor], prompts: list[list[int]], replies: list[list[int]]) -> Tensor:
        inputs, mask = pad(joined(language, visuals, [[*row, language.config.eos_token_id] for row in prompts]))
        labels, real = pad([torch.tensor(reply, device=inputs.device) for reply in replies])
        shifted = language.prepare_decoder_input_ids_from_labels(labels)
        output = language(inputs_embeds=inputs, attention_mask=mask, decoder_input_ids=shifted, use_cache=False)
        return output.logits[real]

    def _encode_prompts(self, asked: list[tuple[Tensor, list[int]]]) -> list[Tensor]:
        prompts = joined(self.model.language_model, [visual for visual, _ in asked], [text for _, text in asked])
        lengths = [len(prompt) for prompt in prompts]
        return list(encode(self.model.language_model.encoder, torch.cat(prompts), lengths).split(lengths))
