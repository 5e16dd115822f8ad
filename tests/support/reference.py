"""One pass of each backbone in plain transformers, one question at a time. The engine must agree with these.

Token ids and pixel values come from the model's own `AutoProcessor`. Only the wording of the prompts is the product's.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoProcessor, AutoTokenizer, Blip2ForConditionalGeneration, Idefics3ForConditionalGeneration

from revise_vqatd.revise import blip2, polar, smolvlm
from revise_vqatd.revise.backbone import PAPER_PROMPT, question_text
from revise_vqatd.revise.chat import BRIEF, LEAD_IN, capitalise

SINGLE_TILE = {"do_image_splitting": False, "do_resize": False}
"""Makes SmolVLM's processor resize an image once, to one tile. By default it first scales it to four tiles' width."""
IGNORED_LABEL = -100


def build_chat_inputs(processor, images, text):
    """SmolVLM's `input_ids` and `pixel_values` for one user turn, through the model's chat template."""
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=prompt, images=list(images) or None, return_tensors="pt", **SINGLE_TILE)


class _Reference:
    def __init__(self, kind, folder, dtype=torch.float32):
        self.model = kind.from_pretrained(folder, dtype=dtype).eval().requires_grad_(False)
        self.processor = AutoProcessor.from_pretrained(folder)
        self.tokenizer = self.processor.tokenizer

    def tokens(self, text):
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()


class SmolVLM(_Reference):
    def __init__(self, folder, dtype=torch.float32):
        super().__init__(Idefics3ForConditionalGeneration, folder, dtype)
        [self.eos] = self.tokens("<end_of_utterance>")

    def first_pass(self, image, question, beams):
        """Two calls of `generate`, or teacher forcing and one call. Returns the answer, explanation and `truncated`."""
        prompt, features = self._encode_prompt(image, question)
        is_answer_complete = True
        if choices := question.choices or (polar.is_polar(question.text) and polar.YES_OR_NO):
            answer = max(choices, key=lambda choice: self._score(prompt, features, f" {capitalise(choice)}."))
        else:
            answer_tokens = self._generate(prompt, features, smolvlm.ANSWER_TOKENS, beams)
            answer, is_answer_complete = self.text(answer_tokens).removesuffix("."), self.eos in answer_tokens
        because = self.tokens(f" {capitalise(answer).removesuffix('.')}, because {LEAD_IN}")
        written = self._generate(prompt + because, features, smolvlm.EXPLANATION_TOKENS, beams)
        reason = self.text(written)
        if self.eos not in written and ". " in reason:
            reason = reason[: reason.rindex(". ") + 1]
        return answer, f"{LEAD_IN} {reason}".strip(), not (is_answer_complete and self.eos in written)

    def score_choices(self, image, question):
        """Each choice's share of the probability of all choices, by teacher forcing."""
        prompt, features = self._encode_prompt(image, question)
        logprobs = [self._score(prompt, features, f" {capitalise(choice)}.") for choice in question.choices]
        return dict(zip(question.choices, torch.stack(logprobs).softmax(0).tolist(), strict=True))

    def score_replies(self, image, text, replies):
        """The log-probability of each of `replies` to a user's turn of exactly `text`."""
        prompt, features = self._encode_text(image, text)
        return [self._score(prompt, features, reply).item() for reply in replies]

    def _encode_prompt(self, image, question):
        return self._encode_text(image, BRIEF.format(question_text(question)))

    def _encode_text(self, image, text):
        inputs = build_chat_inputs(self.processor, [image] if image else [], text)
        features = self.model.get_image_features(inputs.pixel_values).pooler_output[0] if image else None
        return inputs.input_ids[0].tolist(), features

    def _embed(self, tokens, features):
        embeddings = self.model.get_input_embeddings()(tokens := torch.tensor([tokens]))
        if features is not None:
            embeddings[tokens == self.model.config.image_token_id] = features
        return embeddings

    def _generate(self, prompt, features, limit, beams):
        search = {"max_new_tokens": limit, "min_new_tokens": 1, "num_beams": beams, "eos_token_id": self.eos}
        mask = torch.ones(1, len(prompt), dtype=torch.long)
        embeddings = self._embed(prompt, features)
        return self.model.generate(inputs_embeds=embeddings, attention_mask=mask, **search)[0].tolist()

    def _score(self, prompt, features, text):
        tokens = self.tokens(text)
        scores = self.model(inputs_embeds=self._embed(prompt + tokens, features)).logits[0].float().log_softmax(-1)
        return sum(scores[index, token] for index, token in enumerate(tokens, len(prompt) - 1))


class Blip2(_Reference):
    """With either language model, but `later_pass` and `grad_cam` are for T5."""

    def __init__(self, folder):
        super().__init__(Blip2ForConditionalGeneration, folder)
        self.bert = AutoTokenizer.from_pretrained(Path(folder, "first_stage"))
        [self.words] = load_file(Path(folder, "first_stage", "words.safetensors")).values()

    def build_inputs(self, image, question):
        return self.processor(image, PAPER_PROMPT.format(question_text(question)), return_tensors="pt")

    def first_pass(self, image, question, beams):
        """One call of the whole model's `generate`. Returns its text, and whether it lacks the end token."""
        inputs = self.build_inputs(image, question)
        tokens = self.model.generate(**inputs, **self._search(beams))[0].tolist()
        if self.model.config.use_decoder_only_language_model:
            tokens = tokens[inputs.input_ids.shape[1] :]
        return self.text(tokens), self.tokenizer.eos_token_id not in tokens

    def later_pass(self, image, question, explanation, beams, explicit):
        """Eq. 5 to 7."""
        inputs = self._inputs(image, question, explanation, explicit)
        return self.text(self.model.language_model.generate(inputs_embeds=inputs, **self._search(beams))[0])

    def score_choices(self, image, question):
        """Each choice's share of the probability of all choices, by teacher forcing."""
        space = " " if self.model.config.use_decoder_only_language_model else ""
        replies = [self.tokens(f"{space}{choice} because") for choice in question.choices]
        logprobs = [-self.compute_loss(image, question, reply) * len(reply) for reply in replies]
        return dict(zip(question.choices, torch.stack(logprobs).softmax(0).tolist(), strict=True))

    def compute_loss(self, image, question, reply):
        """Transformers' mean loss over the token ids of `reply`."""
        inputs = self.build_inputs(image, question)
        tokens, labels = inputs.input_ids[0].tolist(), reply
        if self.model.config.use_decoder_only_language_model:
            tokens, labels = tokens + reply, [IGNORED_LABEL] * len(tokens) + reply
        return self.model(inputs.pixel_values, torch.tensor([tokens]), labels=torch.tensor([labels])).loss

    def grad_cam(self, image, question, reply):
        seen = []

        def keep(_module, _inputs, output):
            seen.append(output.last_hidden_state.requires_grad_())

        with self.model.vision_model.register_forward_hook(keep), torch.enable_grad():
            labels = torch.tensor([[*self.tokens(reply), self.tokenizer.eos_token_id]])
            inputs = self._inputs(image, question, "", explicit=True)
            (-self.model.language_model(inputs_embeds=inputs, labels=labels).loss).backward()
        heat = (seen[0][0, 1:] * seen[0].grad[0, 1:].mean(0)).sum(1).relu()
        return (heat / heat.sum()).tolist()

    def _inputs(self, image, question, explanation, explicit):
        model, learned, inputs = self.model, self.model.query_tokens, self.build_inputs(image, question)
        words = self.words[self.bert(explanation, add_special_tokens=False).input_ids][None]
        features = model.vision_model(inputs.pixel_values).last_hidden_state
        states = model.qformer(query_embeds=torch.cat([learned, words], 1), encoder_hidden_states=features)[0]
        visual = model.language_projection(states if explicit else states[:, : learned.shape[1]])
        return torch.cat([visual, model.get_input_embeddings()(inputs.input_ids[:, learned.shape[1] :])], 1)

    def _search(self, beams):
        return {"max_new_tokens": blip2.MAX_TOKENS, "min_new_tokens": blip2.MIN_TOKENS, "num_beams": beams}
