import asyncio
import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaForCausalLM

from revise_vqatd.decoding.causal import CausalDecoder
from revise_vqatd.decoding.decoder import Feed
from revise_vqatd.decoding.search import Search, generate

WORDS, EOS = 12, 1


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3)).eval()


@pytest.fixture(scope="module")
def both():
    packed = llama()
    return llama(), CausalDecoder(packed.model, packed.lm_head)


@given(
    prompts=st.lists(st.lists(st.integers(2, WORDS - 1), min_size=1, max_size=40), min_size=1, max_size=4),
    beams=st.integers(1, 5),
    least=st.integers(0, 3),
    most=st.integers(4, 12),
    penalty=st.sampled_from([-1.0, 0.0, 1.0, 2.0]),
)
def test_search_equals_transformers_and_frees_its_cache(both, prompts, beams, least, most, penalty):
    plain, decoder = both
    search = Search(frozenset([EOS]), most, least, beams, penalty)

    async def together():
        found = await asyncio.gather(*(generate(decoder, Feed(None, prompt), search) for prompt in prompts))
        return [list(best.tokens) for best in found]

    options = {"max_new_tokens": most, "min_new_tokens": least, "num_beams": beams, "length_penalty": penalty}
    expected = [
        plain.generate(torch.tensor([prompt]), eos_token_id=EOS, pad_token_id=0, **options)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    assert asyncio.run(together()) == expected
    if decoder.cache.used:
        gc.collect()
    assert decoder.cache.used == 0
