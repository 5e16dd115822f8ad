"""BLIP-2 with OPT, a decoder-only language model. The visual tokens come first, and the reply follows the prompt."""

from typing import Any

import torch
from torch import Tensor

from revise_vqatd.decoding.causal import CausalDecoder
from revise_vqatd.decoding.decoder import VISUAL, Feed
from revise_vqatd.decoding.t5 import pad
from revise_vqatd.errors import RowError
from revise_vqatd.revise.blip2 import Blip2, joined


class Blip2Opt(Blip2):
    space = " "

    def make_decoder(self, language: Any) -> CausalDecoder:
        return CausalDecoder(language.model, language.lm_head)

    def check_length(self, token_count: int) -> None:
        if token_count > (limit := self.model.config.text_config.max_position_embeddings):
            raise RowError(
                f"question too long: {token_count:,} tokens with its image and reply; OPT's limit is {limit:,}"
            )

    async def prompt(self, visual: Tensor | None, tokens: list[int]) -> Feed:
        slots = [] if visual is None else [VISUAL] * len(visual)
        return Feed(None, [*slots, self.model.config.text_config.bos_token_id, *tokens], visual)

    @staticmethod
    def logits(language: Any, visuals: list[Tensor], prompts: list[list[int]], replies: list[list[int]]) -> Tensor:
        pairs = zip(prompts, replies, strict=True)
        rows = joined(language, visuals, [[language.config.bos_token_id, *own, *reply[:-1]] for own, reply in pairs])
        states = language.model(inputs_embeds=pad(rows)[0], use_cache=False).last_hidden_state
        ends = zip(states, rows, replies, strict=True)
        return language.lm_head(torch.cat([own[len(row) - len(reply) : len(row)] for own, row, reply in ends]))
