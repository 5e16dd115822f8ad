"""One pass of SmolVLM as a careful user of transformers would write it.

It runs in fp32 on one tile, encodes each image once, and batches questions of like length.
"""

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

from revise_vqatd.records import Question
from revise_vqatd.revise.backbone import question_text
from revise_vqatd.revise.chat import BRIEF

BATCH = 16
ANSWER_TOKENS, EXPLANATION_TOKENS = 6, 24
SIZE = 512
OPENING = f"<|im_start|>User:<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"


class OnePass:
    def __init__(self, name):
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")

    @torch.inference_mode()
    def __call__(self, rows, beams):
        """The rows, each with an `answer` and an `explanation`."""
        features = {path: self._encode(path) for path in dict.fromkeys(row["image"] for row in rows)}
        rows, done = sorted(rows, key=lambda row: len(row["question"])), []
        for batch in (rows[start : start + BATCH] for start in range(0, len(rows), BATCH)):
            seen = torch.cat([features[row["image"]] for row in batch])
            asked = (BRIEF.format(question_text(Question.from_row(row))) for row in batch)
            prompts = [f"{OPENING}{text}<end_of_utterance>\nAssistant:" for text in asked]
            answers = [text.rstrip(".") for text in self._continue(prompts, seen, ANSWER_TOKENS, beams)]
            prompts = [f"{prompt} {answer}, because" for prompt, answer in zip(prompts, answers, strict=True)]
            reasons = self._continue(prompts, seen, EXPLANATION_TOKENS, beams)
            done += [row | {"answer": a, "explanation": e} for row, a, e in zip(batch, answers, reasons, strict=True)]
        return done

    def _encode(self, path):
        square = Image.open(path).convert("RGB").resize((SIZE, SIZE), Image.Resampling.LANCZOS)
        pixels = torch.frombuffer(bytearray(square.tobytes()), dtype=torch.uint8).view(1, SIZE, SIZE, 3)
        states = self.model.model.vision_model(pixels.permute(0, 3, 1, 2) / 127.5 - 1).last_hidden_state
        return self.model.model.connector(states)[0]

    def _continue(self, prompts, seen, limit, beams):
        encoded = self.tokenizer(prompts, padding=True, return_tensors="pt")
        tokens, mask = encoded.input_ids, encoded.attention_mask
        embeddings = self.model.get_input_embeddings()(tokens)
        embeddings[tokens == self.model.config.image_token_id] = seen
        written = self.model.generate(
            inputs_embeds=embeddings, attention_mask=mask, max_new_tokens=limit, num_beams=beams
        )
        return [text.strip() for text in self.tokenizer.batch_decode(written, skip_special_tokens=True)]
