"""Models with random weights and the real architectures, saved in the hub's layout. Nothing is downloaded."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    Blip2Config,
    Blip2ForConditionalGeneration,
    DetrConfig,
    DetrModel,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    PreTrainedTokenizerFast,
    ResNetConfig,
    T5Config,
    T5ForConditionalGeneration,
)
from transformers.utils import logging

TEXT = """User: Assistant: Question: Answer: Options: Context: Give a very brief answer. Answer the question by
reasoning step by step. Write one short question about this image. What is the color? How many? Yes, because the image
shows a red green blue square circle dog cat man woman street field sky water grass table.
No, maybe it has stripes and spots."""
PAD, EOS = 0, 1
WIDTH = 32
CHAT_TEMPLATE = (
    "<|im_start|>"
    "{% for turn in messages %}"
    "{{ turn.role | capitalize }}:{{ '' if turn.content[0].type == 'image' else ' ' }}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<end_of_utterance>\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
"""SmolVLM's conversation format, for messages whose `content` is a list of parts."""


def smolvlm(folder, seed=0, terse=False):
    """Its pictures are 32 pixels wide, and give 4×4 tokens. A `terse` one ends every reply after one token."""
    special = ["<pad>", "<end_of_utterance>", "<|im_start|>", "<fake_token_around_image>", "<global-img>", "<image>"]
    words = _save_tokenizer(folder, special)
    layers = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4}
    config = Idefics3Config(
        vision_config={**layers, "num_hidden_layers": 1, "image_size": 32, "patch_size": 4},
        text_config={
            **layers,
            "model_type": "llama",
            "num_hidden_layers": 2,
            "num_key_value_heads": 2,
            "vocab_size": words,
            "pad_token_id": PAD,
            "eos_token_id": EOS,
            "bos_token_id": None,
        },
        scale_factor=2,
        image_token_id=special.index("<image>"),
        pad_token_id=PAD,
    )
    model = Idefics3ForConditionalGeneration(config)
    _randomise(model, model.lm_head, seed)
    if terse:
        model.get_input_embeddings().weight.data[:, 0] = model.lm_head.weight.data[EOS, 0] = 10
    # As in the real model, the processor enlarges an image to 4 tiles a side and splits it, unless told otherwise.
    tiling = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}, "do_image_splitting": True}
    save_model(folder, model, image_processor_type="Idefics3ImageProcessor", **tiling)
    _save_processor_config(folder, processor_class="Idefics3Processor", image_seq_len=16)
    Path(folder, "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return str(folder)


def blip2(folder, seed=0, opt=False):
    words = _save_tokenizer(folder, ["<pad>", "</s>"], template="<pad> $A" if opt else "$A </s>")
    layers = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4, "num_hidden_layers": 2}
    t5 = {"d_model": WIDTH, "d_kv": 8, "d_ff": 2 * WIDTH, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    t5 |= {"model_type": "t5", "feed_forward_proj": "gated-gelu", "decoder_start_token_id": PAD}
    causal = {**layers, "model_type": "opt", "ffn_dim": WIDTH, "word_embed_proj_dim": WIDTH, "eos_token_id": EOS}
    config = Blip2Config(
        vision_config={**layers, "image_size": 32, "patch_size": 8},
        qformer_config={**layers, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        text_config={
            **(causal | {"pad_token_id": PAD, "dropout": 0.0} if opt else t5),
            "vocab_size": words + 1,
            "tie_word_embeddings": False,
            "bos_token_id": PAD,
        },
        num_query_tokens=4,
        image_token_index=words,
    )
    model = Blip2ForConditionalGeneration(config)
    _randomise(model, model.language_model.lm_head, seed)
    save_model(folder, model, image_processor_type="BlipImageProcessor", size={"height": 32, "width": 32})
    _save_processor_config(folder, processor_class="Blip2Processor", num_query_tokens=4)
    first_stage = Path(folder, "first_stage")
    embeddings = torch.randn(_save_tokenizer(first_stage, ["[PAD]", "[SEP]", "[CLS]"]), WIDTH)
    save_file({"embeddings.word_embeddings.weight": embeddings}, first_stage / "words.safetensors")
    return str(folder)


def t5(folder):
    words = _save_tokenizer(folder, ["<pad>", "</s>", "<extra_id_0>", "<extra_id_1>"])
    shape = {"d_model": WIDTH, "d_kv": 8, "d_ff": 2 * WIDTH, "num_layers": 1, "num_heads": 4}
    torch.manual_seed(0)
    config = T5Config(vocab_size=words, feed_forward_proj="gated-gelu", decoder_start_token_id=PAD, **shape)
    save_model(folder, T5ForConditionalGeneration(config))
    return str(folder)


def detr(folder):
    resnet = ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4)
    stacks = {f"{stack}_{key}": 1 for stack in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    torch.manual_seed(0)
    config = DetrConfig(backbone_config=resnet, d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16, **stacks)
    model = DetrModel(config)
    for weight in model.parameters():
        if weight.dim() == 4:
            weight.data.normal_(std=1.5 * weight[0].numel() ** -0.5)
    save_model(folder, model)
    return str(folder)


def _save_processor_config(directory, **config):
    Path(directory, "processor_config.json").write_text(json.dumps(config))


def _save_tokenizer(folder, special, template="$A"):
    """`template` places the special tokens that `add_special_tokens=True` adds."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    special_ids = [(token, index) for index, token in enumerate(special)]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special_ids)
    saved = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=special[PAD], eos_token=special[EOS])
    saved.save_pretrained(folder)
    return len(saved)


@torch.no_grad()
def _randomise(model, head, seed):
    """Weights large enough that the reply depends on the picture and the question, and that it sometimes ends."""
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=1.0 if "query_tokens" in name else 1.5 * weight[0].numel() ** -0.5)
        if name.endswith("Attention.q.weight"):
            weight.div_(4)  # T5 does not scale its attention. This sharp, it would make training chaotic.
    head.weight.mul_(2)
    head.weight[EOS].mul_(2)


def save_model(folder, model, **image_processor_config):
    logging.disable_progress_bar()
    model.save_pretrained(folder)
    settings = {"resample": 3, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, **image_processor_config}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
