"""Model folders with the real shapes and random weights. Each token is one word, so text keeps its length."""

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers.initialization import no_init_weights

from revise_vqatd import models as ours
from revise_vqatd.data import hub
from revise_vqatd.decoding.precision import best_device
from revise_vqatd.pipelines.training.recipe import VqaTdRecipe, read_recipe
from revise_vqatd.revise.blip2 import WORD_EMBEDDINGS
from revise_vqatd.vqatd import parts
from revise_vqatd.vqatd.folder import VqaTd
from revise_vqatd.vqatd.steps import MOST_STEPS
from tests.support.tiny import EOS, PAD, save_model

T5 = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
T5 |= {"decoder_start_token_id": PAD, "bos_token_id": PAD}


def blip2(folder, small):
    """BLIP-2 with Flan-T5-XL. The vision tower and Q-Former are transformers' defaults, which are the real ones."""
    text = _t5(small) if small else {"d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32}
    config = hf.Blip2Config(
        vision_config=_layers(32, 64, 2, 1) | {"image_size": 28} if small else {},
        qformer_config=_layers(32, 64, 2, 1) if small else {},
        text_config=T5 | text,
    )
    _save(folder, hf.Blip2ForConditionalGeneration, config)
    _save_words(folder, config.text_config.vocab_size, ["<pad>", "</s>"])
    bert, stage = config.qformer_config, folder / hub.FIRST_STAGE
    _save_words(stage, bert.vocab_size, ["[PAD]", "[SEP]"])
    save_file({WORD_EMBEDDINGS: torch.randn(bert.vocab_size, bert.hidden_size)}, stage / "words.safetensors")


def smolvlm(folder, small):
    """SmolVLM-500M."""
    vision = _layers(32, 64, 2, 1) | {"patch_size": 1, "image_size": 32} if small else _layers(768, 3072, 12, 12)
    text = _layers(30, 64, 15, 2) | {"vocab_size": 512} if small else _layers(960, 2560, 15, 32) | {"vocab_size": 49280}
    ids = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    config = hf.Idefics3Config(
        vision_config={"image_size": 512, "patch_size": 16} | vision,
        text_config={"model_type": "llama", "num_key_value_heads": 5, **ids, **text},
        scale_factor=4,
        image_token_id=PAD,
        pad_token_id=PAD,
    )
    _save(folder, hf.Idefics3ForConditionalGeneration, config)
    special = ["<pad>", "<end_of_utterance>", "<|im_start|>", "<fake_token_around_image>", "<global-img>"]
    _save_words(folder, config.text_config.vocab_size, special)


def vqatd(folder, small):
    """The paper's recipe, at 512 pixels."""
    text = hf.T5Config(
        **T5 | (_t5(small) if small else {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12})
    )
    resnet = hf.ResNetConfig(**{"embedding_size": 8, "hidden_sizes": [16] * 4, "depths": [1] * 4} if small else {})
    _save(folder / "t5", hf.T5ForConditionalGeneration, text)
    _save_words(folder / "t5", text.vocab_size, ["<pad>", "</s>", "<extra_id_0>", "<extra_id_1>"])
    save_model(folder / "detr", hf.DetrModel(hf.DetrConfig(backbone_config=resnet, encoder_layers=1 if small else 6)))
    changes = {"text": str(folder / "t5"), "vision": str(folder / "detr")}
    changes |= {"layers": 1, "width": 36, "solver_steps": 2} if small else {}
    design = read_recipe("vqatd-paper", VqaTdRecipe()).design.model_copy(update=changes)
    model = VqaTd.untrained(design, 64 if small else 512, MOST_STEPS)
    weights = model.fetch(paper=False)
    made = {
        "autoencoder": parts.load_autoencoder(weights, design, whole=False),
        "denoiser": _randomise(parts.load_denoiser(weights, design, whole=False)),
    }
    tensors = torch.nn.ModuleDict(made).named_parameters()
    trained = {
        name: tensor.data
        for name, tensor in tensors
        if tensor.requires_grad or not name.startswith("autoencoder.language.")
    }
    save_file(trained, folder / hub.TRAINED)
    ours.seal(str(folder), model, False, {"rows": 0, "steps": 0, "loss": 0, "recipe": {}})


def _t5(small):
    return {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "vocab_size": 512}


def _layers(width, inner, heads, count):
    return {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "num_hidden_layers": count}


def _save(folder, kind, config):
    with torch.device(best_device()), no_init_weights():
        save_model(folder, _randomise(kind._from_config(config, dtype=torch.bfloat16)))


@torch.no_grad()
def _randomise(model):
    """Each layer keeps the size of its input, so that replies depend on the prompt, and rounding does not build up."""
    for number, (name, weight) in enumerate(model.named_parameters()):
        words = name.endswith(("shared.weight", "embed_tokens.weight"))
        torch.manual_seed(0 if words else 1 + number)  # T5's three embeddings are one.
        if weight.dim() == 1:
            weight.fill_(not name.endswith("bias"))
        else:
            weight.normal_(std=1 if words else weight[0].numel() ** -0.5)
        if name.endswith("Attention.q.weight"):
            weight.div_(8)  # T5 does not scale its attention.
    return model


def _save_words(folder, size, special):
    words = [*special, *(f"w{number}" for number in range(size - len(special)))]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="w0"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special)
    ends = {"pad_token": special[PAD], "eos_token": special[EOS]}
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ends).save_pretrained(folder)
