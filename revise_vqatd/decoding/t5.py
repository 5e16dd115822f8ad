"""T5 on packed batches, in which sequences lie end to end: whole, as in training, or token by token from a cache."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from revise_vqatd.decoding.attention import Family, PackedAttention
from revise_vqatd.decoding.batching import Batched
from revise_vqatd.decoding.cache import Context, KeyValueCache
from revise_vqatd.decoding.decoder import Decoder, Packed
from revise_vqatd.decoding.fusing import fuse_activations, fuse_norms
from revise_vqatd.decoding.transfers import send

Attend = Callable[[int, Any, Tensor], Tensor]
"""From a layer's number, its attention module and its normed input, to that module's output."""


def pad(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Sequences [length, ...] as one tensor, padded on the right, and the mask of what is real."""
    padded = pad_sequence(sequences, batch_first=True)
    return padded, send(np.arange(padded.shape[1]) < np.array([*map(len, sequences)])[:, None], padded.device)


def encode(stack: Any, embeddings: Tensor, lengths: Sequence[int]) -> Tensor:
    """The encoder's states [token, width]."""
    families = [Family.whole(slots, causal=False) for slots in _spans(lengths)]
    return _run(stack, embeddings, _uncached(stack, families, embeddings))


def decode(
    stack: Any,
    embeddings: Tensor,
    lengths: Sequence[int],
    memory: Tensor,
    sources: Sequence[int],
    steering: Tensor | None,
) -> Tensor:
    """The input of the head [token, width], for whole sequences. Each attends to its `sources` tokens of `memory`."""
    own = [Family.whole(slots, causal=True) for slots in _spans(lengths)]
    cross = [Family.cross(slots, length) for slots, length in zip(_spans(sources), lengths, strict=True)]
    to_past, to_memory = _uncached(stack, own, embeddings), _uncached(stack, cross, embeddings, memory)
    return _run(stack, embeddings, to_past, to_memory, steering)


class T5Decoder(Decoder):
    """`await decoder.remember(states)` gives the empty context that cross-attends to encoder states [token, width].

    Their keys and values are computed once, for all beams and choices.
    """

    def __init__(self, model: Any) -> None:
        fuse_activations(model)
        if model.device.type == "cuda":
            fuse_norms(model)
        config, self.stack = model.config, model.decoder
        self.start: int = config.decoder_start_token_id
        cache = KeyValueCache(len(self.stack.block), config.num_heads, config.d_kv, model.dtype, model.device)
        super().__init__(
            self.stack.embed_tokens, model.lm_head, cache, config.num_heads, partial(_position_bias, self.stack)
        )
        self.remember = Batched(self._remember, self.budget, cost=len)

    def _remember(self, encoded: list[Tensor]) -> list[Context]:
        memories = [Context(self.cache, len(states)) for states in encoded]
        slots, states = self._tensor(np.concatenate([memory.slots for memory in memories])), torch.cat(encoded)
        for layer, block in enumerate(self.stack.block):
            self.cache.write(layer, slots, *_keys_and_values(block.layer[1].EncDecAttention, states))
        contexts = [Context(self.cache, 0) for _ in memories]
        for context, memory in zip(contexts, memories, strict=True):
            context.memory = memory
        return contexts

    def forward(self, batch: Packed) -> tuple[Tensor, None]:
        layers, past, memory = self.cache.layers, batch.to_past, batch.to_memory
        assert memory

        def to_past(layer: int, attention: Any, states: Tensor) -> Tensor:
            self.cache.write(layer, batch.slots, *_keys_and_values(attention, states))
            return _attend(attention, states, past, layers[layer])

        def to_memory(layer: int, attention: Any, states: Tensor) -> Tensor:
            return _attend(attention, states, memory, layers[layer])

        return _run(self.stack, batch.embeddings, to_past, to_memory, batch.steering), None


def _run(
    stack: Any, hidden: Tensor, to_self: Attend, to_memory: Attend | None = None, steering: Tensor | None = None
) -> Tensor:
    """`steering` [token, layer + 1, width] shifts the input of each feed-forward layer, and that of the head."""
    shifts = None if steering is None else steering.unbind(1)
    for layer, block in enumerate(stack.block):
        own, feed_forward = block.layer[0], block.layer[-1]
        hidden = hidden + to_self(layer, own.SelfAttention, own.layer_norm(hidden))
        if to_memory:
            hidden = hidden + to_memory(layer, block.layer[1].EncDecAttention, block.layer[1].layer_norm(hidden))
        normed = feed_forward.layer_norm(hidden)
        hidden = hidden + feed_forward.DenseReluDense(normed + shifts[layer] if shifts else normed)
    hidden = stack.final_layer_norm(hidden) + shifts[-1] if shifts else stack.final_layer_norm(hidden)
    return hidden * stack.config.d_model**-0.5 if to_memory and stack.config.scale_decoder_outputs else hidden


def _uncached(stack: Any, families: list[Family], like: Tensor, memory: Tensor | None = None) -> Attend:
    """Attention to the sequences themselves, or to `memory`."""
    heads = stack.config.num_heads
    bias = partial(_position_bias, stack) if memory is None else None
    plan = PackedAttention(families, like.new_empty(1, 2, heads, stack.config.d_kv), heads, bias)

    def attend(_: int, attention: Any, states: Tensor) -> Tensor:
        stored = torch.stack(_keys_and_values(attention, states if memory is None else memory), dim=1)
        return _attend(attention, states, plan, stored)

    return attend


def _attend(attention: Any, states: Tensor, plan: PackedAttention, stored: Tensor) -> Tensor:
    output, _ = plan(attention.q(states).unflatten(1, (attention.n_heads, -1)), stored, scale=1.0)
    return attention.o(output.flatten(1))


def _keys_and_values(attention: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    by_head = (attention.n_heads, -1)
    return attention.k(states).unflatten(1, by_head), attention.v(states).unflatten(1, by_head)


def _position_bias(stack: Any, distance: Tensor) -> Tensor:
    first = stack.block[0].layer[0].SelfAttention
    buckets = first._relative_position_bucket(
        distance, not first.is_decoder, first.relative_attention_num_buckets, first.relative_attention_max_distance
    )
    return first.relative_attention_bias(buckets)


def _spans(lengths: Sequence[int]) -> list[range]:
    return list(starmap(range, pairwise(accumulate(lengths, initial=0))))
