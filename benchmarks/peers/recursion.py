"""SmolVLM's default recursion as a plain batched transformers loop: all rows take each pass together.

It encodes each picture and crop once, drops the rows that have stopped, scores nothing twice, and asks for attention
weights only where a row goes on.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Idefics3ForConditionalGeneration

from benchmarks.peers.batches import in_batches, limits
from revise_vqatd.data.pictures import frame
from revise_vqatd.decoding.decoder import VISUAL
from revise_vqatd.decoding.loading import Pixels, load_model
from revise_vqatd.decoding.precision import best_device
from revise_vqatd.decoding.search import pick
from revise_vqatd.metrics.answers import normalise
from revise_vqatd.records import Step
from revise_vqatd.revise import polar, relevance, smolvlm
from revise_vqatd.revise.chat import Chat
from revise_vqatd.revise.crops import attended_box
from revise_vqatd.revise.folder import PASSES
from revise_vqatd.revise.presuppositions import find_presupposed_phrases
from revise_vqatd.revise.recursion import SURE, confidence


class Prompt(NamedTuple):
    views: tuple
    """Each is a picture, and a box in it or None."""
    text: tuple[int, ...]


class Recursion:
    def __init__(self, weights, dtype=torch.float32, batch=16):
        self.model = load_model(Idefics3ForConditionalGeneration, weights, dtype).to(best_device()).eval()
        self.chat, self.framing, self.batch = Chat(weights, self.model.config), weights.framing, batch
        self.features, self.scores = {}, {}

    @torch.inference_mode()
    def __call__(self, rows):
        """Fills in each row's `steps`, and returns the confidence of each."""
        running, looks, boxes = rows, defaultdict(list), {}
        for number in range(PASSES):
            for row in running:
                views = ((row.picture, None), *([(row.picture, boxes[row])] if number else []))
                clue = row.steps[-1].explanation if number else ""
                looks[row].append(Prompt(views, tuple(self.chat.ask(row.question, clue))))
            self._encode([view for row in running for view in looks[row][-1].views])
            written = self._explain(running, looks, self._answer(running, looks))
            running = [row for row in running if self._goes_on(row)]
            attention = in_batches(self._attention, [(looks[row][-1], *written[row]) for row in running], self.batch)
            boxes = dict(zip(running, map(attended_box, attention), strict=True))
        fits = zip(rows, self._fits(rows), strict=True)
        sure = [confidence(row.steps, exact=bool(row.question.options)) * fit for row, fit in fits]
        self.features.clear(), self.scores.clear()
        return sure

    @torch.inference_mode()
    def log_probabilities(self, row, tokens):
        """Of each of `tokens`, as the reply to a first look."""
        self._encode(views := ((row.picture, None),))
        return self._score_tokens([(Prompt(views, tuple(self.chat.ask(row.question))), tokens)])[0]

    def _answer(self, rows, looks):
        chat, found = self.chat, {}
        options = {r: r.question.options or (polar.YES_OR_NO if polar.is_polar(r.question.text) else []) for r in rows}
        free = [row for row in rows if not options[row]]
        asked = [(looks[row][-1], [], row.script and row.script[len(row.steps)].answer_tokens) for row in free]
        for row, (tokens, score) in zip(free, self._write(asked, smolvlm.ANSWER_TOKENS), strict=True):
            found[row] = Step(chat.tokenizer.decode(tokens).removesuffix("."), "", math.exp(score))
        weighed = {
            row: options[row] or list(dict.fromkeys([*(step.answer for step in row.steps), found[row].answer]))
            for row in rows
            if options[row] or row.steps
        }
        blind = {r: [Prompt((), looks[r][0].text)] if r.steps and r.question.options else [] for r in weighed}
        pairs = {
            row: [[(prompt, tuple(text)) for text in chat.answers(answers)] for prompt in (*looks[row], *blind[row])]
            for row, answers in weighed.items()
        }
        self._score([pair for table in pairs.values() for line in table for pair in line])
        for row, answers in weighed.items():
            table, seen = np.array([[self.scores[pair] for pair in line] for line in pairs[row]]), len(looks[row])
            scores = table[:seen].mean(0) - smolvlm.BLIND_SHARE * table[seen:].sum(0)
            answer, share = pick(answers, scores.tolist())
            found[row] = Step(answer, "", share if options[row] else math.exp(scores.max()))
        return found

    def _explain(self, rows, looks, found):
        """Appends a step to each row. Returns the opening and the tokens of each new explanation."""
        chat, known = self.chat, {row: self._known(row, found[row]) for row in rows}
        new = [row for row in rows if not known[row]]
        starts = [chat.because(found[row].answer, chat.lead_in) for row in new]
        lengths = [row.script and row.script[len(row.steps)].explanation_tokens for row in new]
        asked = list(zip((looks[row][-1] for row in new), starts, lengths, strict=True))
        written = {}
        for row, start, (tokens, _) in zip(new, starts, self._write(asked, smolvlm.EXPLANATION_TOKENS), strict=True):
            written[row], known[row] = (start, tokens), replace(found[row], explanation=chat.explanation(tokens))
        for row in rows:
            row.steps.append(replace(known[row], probability=found[row].probability))
        return written

    def _known(self, row, step):
        """The earlier step that gave this answer."""
        if row.script:
            *earlier, answer = (recorded.answer for recorded in row.script[: len(row.steps) + 1])
        else:
            *earlier, answer = (
                own.answer if row.question.options else normalise(own.answer) for own in (*row.steps, step)
            )
        return row.steps[earlier.index(answer)] if answer in earlier else None

    def _goes_on(self, row):
        if row.script:
            return len(row.steps) < len(row.script)
        *earlier, answer = (s.answer if row.question.options else normalise(s.answer) for s in row.steps)
        return answer not in earlier and row.steps[-1].probability < SURE and len(row.steps) < PASSES

    def _fits(self, rows):
        targets, pairs = self._select_targets(rows), {}
        for row, target in targets.items():
            prompt = Prompt(((row.picture, None),), tuple(self.chat.say(relevance.PRESENCE_QUESTION.format(target))))
            pairs[row] = [(prompt, tuple(self.chat.tokenizer(answer))) for answer in relevance.PRESENCE_ANSWERS]
        self._score([pair for both in pairs.values() for pair in both])
        logits = {row: self.scores[yes] - self.scores[no] for row, (yes, no) in pairs.items()}
        return [relevance.compute_relevance(logits[row]) if row in logits else 1.0 for row in rows]

    def _select_targets(self, rows):
        """The noun to look for, for each row that presupposes an object."""
        phrases = {row: find_presupposed_phrases(row.question.text) for row in rows}
        words = {word for row in rows for phrase in phrases[row] for word in phrase}
        prefixes = [Prompt((), tuple(self.chat.tokenizer(f" {text}"))) for text in relevance.CONCRETENESS_PREFIXES]
        pairs = {word: [(prefix, tuple(self.chat.tokenizer(f" {word}"))) for prefix in prefixes] for word in words}
        self._score([pair for word in sorted(words) for pair in pairs[word]])
        scores = {word: relevance.compute_concreteness([self.scores[pair] for pair in pairs[word]]) for word in words}
        concrete = {word for word in words if scores[word] > relevance.MIN_CONCRETENESS}
        heads = {row: [phrase[-1] for phrase in phrases[row] if concrete.issuperset(phrase)] for row in rows}
        return {row: heads[row][0] for row in rows if heads[row]}

    def _encode(self, views):
        vision = self.model.model.vision_model

        def encode(batch):
            images = [frame(picture.original, self.framing, box) if box else picture.pixels for picture, box in batch]
            pixels = Pixels(self.framing)(images, vision.embeddings.patch_embedding.weight)
            return self.model.model.connector(vision(pixels).last_hidden_state)

        new = [view for view in dict.fromkeys(views) if view not in self.features]
        self.features |= zip(new, in_batches(encode, new, 1 if vision.device.type == "cpu" else 64), strict=True)

    def _tokens(self, prompt, more):
        return [*self.chat.opening, *self.chat.picture * len(prompt.views), *prompt.text, *more]

    def _inputs(self, pairs):
        """Prompts, each with more tokens, padded on the left."""
        rows = [torch.tensor(self._tokens(*pair)) for pair in pairs]
        tokens = pad_sequence(rows, True, VISUAL - 1, "left").to(self.model.device)
        embeddings = self.model.get_input_embeddings()(tokens.clamp(min=0))
        if seen := [self.features[view] for prompt, _ in pairs for view in prompt.views]:
            embeddings[tokens == VISUAL] = torch.cat(seen)
        return {"inputs_embeds": embeddings, "attention_mask": (tokens >= VISUAL).long()}

    def _write(self, asked, most):
        """The tokens that follow each prompt and opening, and their log-probability."""

        def write(batch):
            inputs, ends = self._inputs([item[:2] for item in batch]), {"eos_token_id": self.chat.eos}
            options = {"output_logits": True, "return_dict_in_generate": True, **limits([i[2] for i in batch], most)}
            output = self.model.generate(**inputs, **ends, **options)
            scores = self.model.compute_transition_scores(output.sequences, output.logits, normalize_logits=True)
            for (*_, length), tokens, own in zip(batch, output.sequences.tolist(), scores.tolist(), strict=True):
                length = tokens.index(self.chat.eos) + 1 if self.chat.eos in tokens else length
                yield tokens[:length], sum(own[:length])

        return in_batches(write, asked, self.batch, lambda item: len(self._tokens(*item[:2])))

    def _score(self, pairs):
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self.scores]
        scores = in_batches(self._score_tokens, new, self.batch, lambda pair: len(self._tokens(*pair)))
        self.scores |= zip(new, map(sum, scores), strict=True)

    def _score_tokens(self, pairs):
        inputs, keep = self._inputs([(prompt, text[:-1]) for prompt, text in pairs]), max(len(t) for _, t in pairs)
        scores = self.model(**inputs, logits_to_keep=keep, use_cache=False).logits.float().log_softmax(-1)
        wanted = pad_sequence([torch.tensor(text) for _, text in pairs], True, 0, "left").to(scores.device)
        found = scores.gather(2, wanted[..., None])[..., 0].tolist()
        return [own[-len(text) :] for own, (_, text) in zip(found, pairs, strict=True)]

    def _attention(self, batch):
        """Fused attention gives no weights, so the explanation is read once more without it."""
        text_model, pairs = self.model.model.text_model, [(p, [*start, *tokens[:-1]]) for p, start, tokens in batch]
        text_model.set_attn_implementation("eager")
        layers = text_model(**self._inputs(pairs), output_attentions=True, use_cache=False).attentions
        text_model.set_attn_implementation("sdpa")
        first, last = (round(share * len(layers)) for share in smolvlm.WATCHED_DEPTH)
        weights = sum(layer.float().sum(1) for layer in layers[first:last]).cpu().numpy()
        for own, (prompt, more), (_, start, tokens) in zip(weights, pairs, batch, strict=True):
            seen = own[-len(prompt.text) - len(more) :, -len(self._tokens(prompt, more)) :][:, self.chat.first_picture]
            yield seen[-(len(tokens) - 1 or len(start) + 1) :].sum(0) / (seen.sum(0) + 1e-9)
