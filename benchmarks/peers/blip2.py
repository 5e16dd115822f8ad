"""ReVisE on BLIP-2 as plain transformers loops: a careful one, and the paper's five whole passes."""

import torch
from transformers import Blip2ForConditionalGeneration

from benchmarks.peers.batches import in_batches, limits
from revise_vqatd.decoding.loading import Pixels, Tokenizer, load_model
from revise_vqatd.decoding.precision import best_device
from revise_vqatd.decoding.t5 import pad
from revise_vqatd.records import Step
from revise_vqatd.revise import blip2
from revise_vqatd.revise.backbone import PAPER_PROMPT, question_text
from revise_vqatd.revise.folder import PAPER_BEAMS, PASSES


class Blip2Loop:
    """Its rows follow their scripts, since the only weights at hand are random."""

    def __init__(self, weights, dtype, batch):
        self.model = load_model(Blip2ForConditionalGeneration, weights, dtype).to(best_device()).eval()
        folder, words = blip2.first_stage(weights)
        self.bert, self.words = Tokenizer(folder), words.to(self.model.query_tokens)
        self.tokenizer, self.pixels, self.batch = Tokenizer(weights.base), Pixels(weights.framing), batch

    @torch.inference_mode()
    def __call__(self, rows):
        """Encodes each picture once, and drops the rows that have stopped."""
        features = dict(zip(rows, in_batches(self._encode, rows, self.batch), strict=True))
        while rows := [row for row in rows if len(row.steps) < len(row.script)]:
            self._pass(rows, lambda batch: torch.stack([features[row] for row in batch]))

    @torch.inference_mode()
    def as_published(self, rows):
        for _ in range(PASSES):
            self._pass(rows, self._encode)

    @torch.inference_mode()
    def log_probabilities(self, row, tokens):
        """Of each of `tokens`, as the reply to a first look."""
        inputs, labels = self._inputs([row], self._encode([row])), torch.tensor([tokens], device=self.model.device)
        scores = self.model.language_model(**inputs, labels=labels).logits.float().log_softmax(-1)
        return scores.gather(2, labels[..., None]).flatten().tolist()

    def _pass(self, rows, see):
        def write(batch):
            lengths = [reply_tokens(row.script[min(len(row.steps), len(row.script) - 1)]) for row in batch]
            search = {"num_beams": PAPER_BEAMS, **limits(lengths, blip2.MAX_TOKENS)}
            written = self.model.language_model.generate(**self._inputs(batch, see(batch)), **search).tolist()
            return [self.tokenizer.decode(own[1 : length + 1]) for own, length in zip(written, lengths, strict=True)]

        for row, text in zip(rows, in_batches(write, rows, self.batch, lambda r: len(r.question.text)), strict=True):
            row.steps.append(Step("", text, 1.0))

    def _encode(self, rows):
        vision = self.model.vision_model
        return vision(self.pixels([row.picture.pixels for row in rows], next(vision.parameters()))).last_hidden_state

    def _inputs(self, rows, features):
        language, end = self.model.language_model, self.model.config.text_config.eos_token_id
        clues = [self.bert(row.steps[-1].explanation) if row.steps else [] for row in rows]
        queries = [torch.cat([self.model.query_tokens[0], self.words[clue]]) for clue in clues]
        seen = blip2.visual_tokens(self.model, features, *pad(queries))
        prompts = [[*self.tokenizer(PAPER_PROMPT.format(question_text(row.question))), end] for row in rows]
        inputs, mask = pad(blip2.joined(language, [s[: len(q)] for s, q in zip(seen, queries, strict=True)], prompts))
        return {"inputs_embeds": inputs, "attention_mask": mask}


def reply_tokens(recorded):
    """BLIP-2 writes the answer and the explanation as one reply."""
    return recorded.answer_tokens + recorded.explanation_tokens
