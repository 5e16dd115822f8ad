"""Any decoder-only model of transformers, run on packed batches through its attention interface."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from revise_vqatd.decoding.attention import PackedAttention
from revise_vqatd.decoding.cache import KeyValueCache
from revise_vqatd.decoding.decoder import Decoder, Packed
from revise_vqatd.decoding.fusing import fuse_norms


@dataclass(frozen=True)
class Watch:
    """Record how much each token attends to the tokens at `positions`, in `layers`."""

    positions: slice
    layers: range


@dataclass
class _Pass:
    cache: KeyValueCache
    slots: Tensor
    attend: PackedAttention
    watch: Watch | None
    weights: Tensor | None = None


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    packed: _Pass | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if packed is None:
        plain = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
        return plain.transpose(1, 2), None
    layer = module.layer_idx
    packed.cache.write(layer, packed.slots, key[0].transpose(0, 1), value[0].transpose(0, 1))
    watch = packed.watch.positions if packed.watch and layer in packed.watch.layers else None
    output, weights = packed.attend(query[0].transpose(0, 1), packed.cache.layers[layer], scaling, watch)
    if weights is not None:
        packed.weights = weights if packed.weights is None else packed.weights + weights
    return output[None], None


AttentionInterface.register("packed", _packed_attention)


class CausalDecoder(Decoder):
    """Takes over `model`. Called in the usual way, it then takes only whole sequences, padded on the right."""

    def __init__(self, model: PreTrainedModel, head: nn.Module, watch: Watch | None = None) -> None:
        config = model.config
        self.model, self.watch, heads = model, watch, config.num_attention_heads
        model.set_attn_implementation("packed")
        if model.device.type == "cuda":
            fuse_norms(model)
        key_heads = getattr(config, "num_key_value_heads", heads)
        width = getattr(config, "head_dim", config.hidden_size // heads)
        cache = KeyValueCache(config.num_hidden_layers, key_heads, width, model.dtype, model.device)
        super().__init__(model.get_input_embeddings(), head, cache, heads)

    def forward(self, batch: Packed) -> tuple[Tensor, Tensor | None]:
        packed = _Pass(self.cache, batch.slots, batch.to_past, self.watch)
        output = self.model(
            inputs_embeds=batch.embeddings[None], position_ids=batch.positions[None], use_cache=False, packed=packed
        )
        return output.last_hidden_state[0], packed.weights
