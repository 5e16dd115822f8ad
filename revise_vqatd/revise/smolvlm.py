"""SmolVLM, the default backbone. It has no Q-Former, so its new look is ours: an enlarged crop, and the last reason."""

import asyncio
import hashlib
import math
import re
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from transformers import Idefics3ForConditionalGeneration

from revise_vqatd.data.pictures import frame
from revise_vqatd.decoding.batching import Batched
from revise_vqatd.decoding.cache import Context
from revise_vqatd.decoding.causal import CausalDecoder, Watch
from revise_vqatd.decoding.conversions import Conversion
from revise_vqatd.decoding.decoder import Feed
from revise_vqatd.decoding.int8 import quantise
from revise_vqatd.decoding.loading import Pixels, load_model
from revise_vqatd.decoding.precision import best_device, cast_parameters, dtype_of
from revise_vqatd.decoding.search import Hypothesis, Search, generate, pick, score
from revise_vqatd.decoding.vision import quantise_vision, straighten_patches
from revise_vqatd.errors import RowError
from revise_vqatd.records import Box, Picture, Question, Settings, Step, Weights
from revise_vqatd.revise import curiosity, polar, relevance
from revise_vqatd.revise.backbone import Reply
from revise_vqatd.revise.chat import Chat
from revise_vqatd.revise.crops import attended_box, random_box

ANSWER_TOKENS = 12
EXPLANATION_TOKENS = 40
QUESTION_TOKENS = 24
USUAL_TOKENS = 300
"""What a question holds in the cache, with its picture, a crop and their prompts."""
INVITATION = "Write one short question about this image."
BLIND_SHARE = 0.6
"""How much of the model's liking for a choice, with no picture, later passes take away."""
WATCHED_DEPTH = (3 / 8, 13 / 16)
"""The layers whose attention follows the words: 12 to 25 of 32."""
CALIBRATION = Question("What is the man in the red jacket holding, and how many people stand behind him?")
CALIBRATION_REPLY = " A kite, because the image shows a long string in his hand and 3 children watching the sky."


@dataclass(frozen=True)
class Scene:
    """A picture that the language model has read."""

    picture: Picture | None
    context: Context
    _shared: dict[Hashable, tuple[object, asyncio.Future[Any]]] = field(default_factory=dict)

    async def once[Output](
        self, key: Hashable, work: Callable[[], Awaitable[Output]], version: object = None
    ) -> Output:
        """Work that the picture's questions share, such as reading a crop. A key keeps only its latest `version`."""
        kept, begun = self._shared.get(key, (None, None))
        if not begun or kept != version or (begun.done() and begun.exception()):
            self._shared[key] = version, (begun := asyncio.ensure_future(work()))
        return await asyncio.shield(begun)


class Pass(NamedTuple):
    shown: Context
    """Its pictures."""
    asked: Context
    """Its prompt, read but for the last token."""
    step: Step


class SmolVLM:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        device, int8 = best_device(), settings.precision == "int8"
        model = load_model(Idefics3ForConditionalGeneration, weights, "auto" if int8 else dtype_of(settings.precision))
        self._int8 = Conversion(weights) if int8 else None
        if self._int8:
            quantise_vision(model.model.vision_model, self._int8.tensors)
            quantise(model.model.connector, self._int8.tensors)
            quantise(model, self._int8.tensors, smooth=True)
            model.float()
        else:
            straighten_patches(model.model.vision_model)
            cast_parameters(model, dtype_of(settings.precision))
        model.to(device)
        self.model, self.chat, self.settings = model.model, Chat(weights, model.config), settings
        layers = range(*(round(share * model.config.text_config.num_hidden_layers) for share in WATCHED_DEPTH))
        self.decoder = CausalDecoder(self.model.text_model, model.lm_head, Watch(self.chat.first_picture, layers))
        self.places = self.decoder.reserve(USUAL_TOKENS + EXPLANATION_TOKENS * (settings.beams or 1), 32, 512)
        self._framing, self._pixels = weights.framing, Pixels(weights.framing)
        self._encode = Batched.on(device, self._encode_images, budget=64)
        self._target_selector = relevance.TargetSelector(self._score_word)
        self._search = Search(
            frozenset([self.chat.eos]), ANSWER_TOKENS, 1, settings.beams or 1, settings.length_penalty
        )

    async def warm_up(self) -> None:
        """The first pass sets the scales of int8, so it is the same everywhere, and not a user's question."""
        chat, size = self.chat, (self._framing.size, self._framing.size)
        if self._int8 and not self._int8.found:
            pixels = Image.effect_mandelbrot(size, (-2, -1.5, 1, 1.5), 50).convert("RGB").tobytes()
            text = [*chat.ask(CALIBRATION), *chat.tokenizer(CALIBRATION_REPLY)]
            tokens = [*chat.opening, *chat.picture, *text]
            await self.decoder.read([Feed(None, tokens, await self._encode(pixels), targets=text)])
        if self._int8:
            self._int8.close()
        self._blind = Scene(None, await self._read(None, chat.opening))

    async def see(self, picture: Picture | None) -> Scene:
        return Scene(picture, await self._show(self._blind.context, picture.pixels)) if picture else self._blind

    async def answer(self, scene: Scene, question: Question) -> Reply:
        context, prompt = scene.context, self.chat.ask(question)
        if preamble := self.chat.preamble(question):
            context = await scene.once("preamble", partial(self._read, context, preamble), version=preamble)
        asked = await self._ask(context, prompt[len(preamble) :])
        return self._reply(scene, question, [Pass(scene.context, asked, await self._decide(asked, question))])

    async def propose(self, scene: Scene, number: int) -> Question:
        if not scene.picture:
            raise RowError("no question: and no image to ask one about")
        drafts = await scene.once("drafts", lambda: asyncio.gather(*(self._draft(scene, s) for s in curiosity.STARTS)))
        return curiosity.best_first(drafts)[number]

    async def fit(self, scene: Scene, question: Question) -> float:
        if not scene.picture or not (target := await self._target_selector.select_target(question.text)):
            return 1.0
        logit = await scene.once(("presence", target), partial(self._score_presence, scene, target))
        return relevance.compute_relevance(logit)

    async def _score_presence(self, scene: Scene, target: str) -> float:
        asked = await self._ask(scene.context, self.chat.say(relevance.PRESENCE_QUESTION.format(target)))
        answers = [self.chat.tokenizer(answer) for answer in relevance.PRESENCE_ANSWERS]
        yes, no = await score(self.decoder, asked, self.chat.turn[-1:], answers)
        return yes - no

    async def _score_word(self, prefix: str, word: str) -> float:
        """The log-probability of `word` after a user's turn that begins with `prefix` and has no image."""
        tokens = self.chat.tokenizer(f" {prefix}")
        context = await self._blind.once(prefix, partial(self._ask, self._blind.context, tokens))
        [logprob] = await score(self.decoder, context, tokens[-1:], [self.chat.tokenizer(f" {word}")])
        return logprob

    async def _score_specificity(self, scene: Scene, question: Question) -> float:
        """From how much likelier the model is to ask `question` with the image than without it."""
        words, lead = [self.chat.tokenizer(f" {question.text.strip()}")[:QUESTION_TOKENS]], self.chat.turn[-1:]
        contexts = await asyncio.gather(self._inviting(scene), self._inviting(self._blind))
        [seeing], [blind] = await asyncio.gather(*(score(self.decoder, context, lead, words) for context in contexts))
        return curiosity.compute_specificity(seeing - blind)

    async def _draft(self, scene: Scene, words: str) -> curiosity.Draft:
        start = self.chat.tokenizer(f" {words}")
        best = await self._write(await self._inviting(scene), start, QUESTION_TOKENS)
        text, *rest = re.split(r"[?.\n]", self.chat.tokenizer.decode([*start, *best.tokens]))
        question = Question(f"{text}?")
        if not rest and best.is_truncated(self._search):
            return curiosity.Draft(question, "unknown", 0.0)  # Ranks last.
        step = (await self.answer(scene, question)).step
        specificity = await self._score_specificity(scene, question)
        return curiosity.Draft(question, step.answer, step.probability * specificity)

    async def _again(self, scene: Scene, question: Question, passes: list[Pass], step: Step) -> Reply:
        context, box = scene.context, None
        if scene.picture and step.attention:
            box = attended_box(step.attention)
            if self.settings.look == "random":
                image_digest = hashlib.sha256(scene.picture.pixels).hexdigest()
                seed = f"{self.settings.look_seed} {image_digest} {question.all_text} {len(passes)}"
                box = random_box(len(step.attention), seed)
            context = await self._crop(scene, box)
        asked = await self._ask(context, self.chat.ask(question, clue=step.explanation))
        found = await (self._decide(asked, question) if self.settings.paper else self._weigh(passes, asked, question))
        return self._reply(scene, question, [*passes, Pass(context, asked, replace(found, box=box))])

    def _reply(self, scene: Scene, question: Question, passes: list[Pass]) -> Reply:
        last = passes[-1]
        return Reply(last.step, partial(self._explain, scene, *last), partial(self._again, scene, question, passes))

    async def _decide(self, asked: Context, question: Question) -> Step:
        """The answer of one look by itself."""
        if options := self._options(question):
            answer, probability = pick(options, await self._score(asked, options))
            return Step(answer, "", probability)
        best = await self._write(asked, [], ANSWER_TOKENS)
        answer = self.chat.tokenizer.decode(best.tokens).removesuffix(".")
        return Step(answer, "", math.exp(best.total), truncated=best.is_truncated(self._search))

    async def _weigh(self, passes: list[Pass], asked: Context, question: Question) -> Step:
        """The answer that all looks so far support best. A new look adds to the evidence, and does not replace it."""
        answers = options = self._options(question)
        truncated_by_answer: dict[str, bool] = {}
        if not options:
            candidates = [*(earlier.step for earlier in passes), await self._decide(asked, question)]
            truncated_by_answer = {step.answer: step.truncated for step in candidates}
            answers = list(truncated_by_answer)
        looks = [*(earlier.asked for earlier in passes), asked]
        scores = np.mean(await asyncio.gather(*(self._score(look, answers) for look in looks)), axis=0)
        if question.options:
            blind = await self._score(await self._ask(self._blind.context, self.chat.ask(question)), answers)
            scores -= BLIND_SHARE * np.array(blind)
        answer, share = pick(answers, scores.tolist())
        if options:
            return Step(answer, "", share)
        return Step(answer, "", math.exp(scores.max()), truncated=truncated_by_answer[answer])

    def _options(self, question: Question) -> list[str]:
        is_polar = not self.settings.paper and polar.is_polar(question.text)
        return question.options or (polar.YES_OR_NO if is_polar else [])

    async def _explain(self, scene: Scene, shown: Context, asked: Context, step: Step) -> Step:
        best = await self._write(asked, self.chat.because(step.answer, self.chat.lead_in), EXPLANATION_TOKENS)
        attention = _where_it_looked(best.context, asked, shown) if scene.picture else None
        truncated = step.truncated or best.is_truncated(self._search)
        return replace(step, explanation=self.chat.explanation(best.tokens), attention=attention, truncated=truncated)

    async def _crop(self, scene: Scene, box: Box) -> Context:
        assert scene.picture
        original = scene.picture.original

        async def show() -> Context:
            cut = partial(frame, original, self._framing, box)  # A GPU should not wait for a JPEG; a CPU has to.
            return await self._show(
                scene.context, cut() if self.decoder.device.type == "cpu" else await asyncio.to_thread(cut)
            )

        return await scene.once(box, show)

    async def _inviting(self, scene: Scene) -> Context:
        return await scene.once(INVITATION, lambda: self._ask(scene.context, self.chat.say(INVITATION)))

    async def _show(self, context: Context, pixels: bytes) -> Context:
        return await self._read(context, self.chat.picture, await self._encode(pixels))

    async def _ask(self, context: Context, prompt: list[int]) -> Context:
        """Reads a prompt but for its last token, which `_write` and `_score` begin with."""
        return await self._read(context, prompt[:-1])

    async def _write(self, asked: Context, start: list[int], limit: int) -> Hypothesis:
        feed = Feed(asked, [self.chat.turn[-1], *start])
        return await generate(self.decoder, feed, replace(self._search, max_new_tokens=limit))

    async def _score(self, asked: Context, answers: list[str]) -> list[float]:
        return await score(self.decoder, asked, self.chat.turn[-1:], self.chat.answers(answers))

    async def _read(self, context: Context | None, tokens: list[int], visual: Tensor | None = None) -> Context:
        return (await self.decoder.read([Feed(context, tokens, visual)]))[0].context

    def _encode_images(self, images: list[bytes]) -> list[Tensor]:
        vision = self.model.vision_model
        features = vision(self._pixels(images, vision.embeddings.patch_embedding.weight)).last_hidden_state
        return list(self.model.connector(features))


def _where_it_looked(written: Context, asked: Context, shown: Context) -> tuple[float, ...]:
    """The explanation's attention over that of all the text, which cancels the cells that draw attention regardless."""
    reply, text = ([c.attention for c in written.since(start) if c.attention is not None] for start in (asked, shown))
    own = np.concatenate(reply[:-1] or reply).sum(0)
    ratio = own / (np.concatenate(text).sum(0) + 1e-9) + 1e-9
    return tuple((ratio / ratio.sum()).tolist())
