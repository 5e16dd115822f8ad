"""One forward pass of a language model for many questions at once, each wherever it is in its prompt or reply."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from revise_vqatd.decoding import lanes
from revise_vqatd.decoding.attention import Family, PackedAttention
from revise_vqatd.decoding.batching import Batched, Overlapped
from revise_vqatd.decoding.cache import Context, KeyValueCache
from revise_vqatd.decoding.graphs import Capture, Graphs, bucket, cuda_capture
from revise_vqatd.decoding.transfers import fetch, send

VISUAL = -1
"""Stands among a feed's tokens for one row of its `visual` embeddings."""
CPU_TOKENS, GPU_TOKENS = 1024, 16384
"""The most in one batch."""
CACHE_SHARE = 0.4
"""Of a GPU's free memory. The rest is for activations, and for other models on it."""
LANE_WORK = 8 * 1024**2
"""Tokens times the squared width. Each such amount is worth another lane, which must read all the weights again."""
GRAPH_KEYS = 512
"""A longer question stays out of the graph, where all others would be padded to its length."""


@dataclass(slots=True)
class Feed:
    """Tokens to read after `context`, and what to report about the tokens that may follow."""

    context: Context | None
    tokens: Sequence[int]
    visual: Tensor | None = None
    top: int = 0
    """How many of the likeliest next tokens to report."""
    targets: Sequence[int] = ()
    """Tokens to score, one after each of the last `len(targets)` tokens."""
    steering: Tensor | None = None
    """Replaces the context's steering, from these tokens on."""


@dataclass(slots=True)
class Reading:
    """The outcome of a feed. All scores are log-probabilities."""

    context: Context
    top: list[tuple[int, float]]
    targets: list[float]


@dataclass(frozen=True)
class Packed:
    """The new tokens of a batch, end to end."""

    embeddings: Tensor
    positions: Tensor
    slots: Tensor
    to_past: PackedAttention
    to_memory: PackedAttention | None
    steering: Tensor | None
    """[token, ...]"""

    def tensors(self) -> list[Tensor]:
        plans = [tensor for plan in (self.to_past, self.to_memory) if plan for tensor in plan.tensors()]
        return [
            self.embeddings,
            self.positions,
            self.slots,
            *plans,
            *([] if self.steering is None else [self.steering]),
        ]


class Decoder(ABC):
    """`await decoder.read(feeds)` runs the continuations of one question, in a batch with those of all others."""

    def __init__(
        self,
        embed: nn.Module,
        head: nn.Module,
        cache: KeyValueCache,
        heads: int,
        bias: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.embed, self.head, self.cache, self.heads, self.bias = embed, head, cache, heads, bias
        self.device, self.width = cache.layers[0].device, next(embed.parameters()).shape[1]
        self.budget = CPU_TOKENS if self.device.type == "cpu" else GPU_TOKENS
        self._eager = Batched(self._read, self.budget, _size)
        self._replayed = Overlapped(lambda questions: self._start(self._extend(questions), True), self.budget, _size)
        self.graphs: Graphs[Packed, tuple[Tensor, Tensor | None]] | None = None
        if self.device.type == "cuda":
            self.use_graphs(cuda_capture())

    @abstractmethod
    def forward(self, batch: Packed) -> tuple[Tensor, Tensor | None]:
        """The input of the head [token, width], and each token's attention to the picture if that is watched.

        It must neither wait for the device nor copy to it, since a CUDA graph records only kernels.
        """

    def use_graphs(self, capture: Capture) -> None:
        self.graphs = Graphs(self.forward, capture)
        self.cache.on_move, self._eager.waves = self.graphs.clear, True

    def reserve(self, tokens: int, on_cpu: int, on_gpu: int) -> int:
        """How many questions of this many tokens to run at once. On a GPU, the cache takes their memory now."""
        if self.device.type == "cpu":
            return on_cpu
        return self.cache.reserve(tokens, on_gpu, int(CACHE_SHARE * torch.cuda.mem_get_info(self.device)[0]))

    def read(self, feeds: Sequence[Feed]) -> Awaitable[list[Reading]]:
        """Questions that are writing, a token at a time, go through a graph. Prompts have too many shapes."""
        return (self._replayed if self.graphs and all(map(_is_step, feeds)) else self._eager)(feeds)

    def _read(self, questions: list[Sequence[Feed]]) -> list[list[Reading]]:
        asked, sizes = self._extend(questions), [*map(_size, questions)]
        parts = _divide(sizes, min(lanes.count(self.device), 1 + sum(sizes) * self.width**2 // LANE_WORK))

        def run(part: list[int]) -> dict[int, list[Reading]]:
            return dict(zip(part, self._start([asked[index] for index in part], replay=False), strict=True))

        with lanes.for_width(self.width):
            read = ChainMap(*lanes.side_by_side(run, parts))
        return [read[index] for index in range(len(questions))]

    def _extend(self, questions: list[Sequence[Feed]]) -> list[list[tuple[Feed, Context]]]:
        cache = self.cache
        return [
            [(feed, Context(cache, len(feed.tokens), feed.context, feed.steering)) for feed in feeds]
            for feeds in questions
        ]

    def _start(self, questions: list[list[tuple[Feed, Context]]], replay: bool) -> Iterator[list[Reading]]:
        """Queues the device's work. The result waits for it."""
        feeds = [feed for question in questions for feed, _ in question]
        contexts = [context for question in questions for _, context in question]
        static = (bucket(len(questions)), max(map(len, questions))) if replay else None
        batch = self._pack(feeds, contexts, list(accumulate(map(len, questions), initial=0)), static)
        hidden, attention = self.graphs(batch) if self.graphs and replay else self.forward(batch)
        ends = list(accumulate([len(feed.tokens) for feed in feeds]))
        arrival = fetch(*self._score(feeds, ends, hidden), *([] if attention is None else [attention]))

        def finish() -> Iterator[list[Reading]]:
            tokens, scores, wanted, *watched = arrival()
            for weights in map(Tensor.numpy, watched):
                for context, end in zip(contexts, ends, strict=True):
                    context.attention = weights[end - len(context.own) : end].copy()
            tops, targets = map(zip, tokens.tolist(), scores.tolist(), strict=True), iter(wanted.tolist())
            for question in questions:
                yield [
                    Reading(
                        context,
                        [*next(tops)][: feed.top] if feed.top else [],
                        [*islice(targets, len(feed.targets))] if feed.targets else [],
                    )
                    for feed, context in question
                ]

        return finish()

    def _pack(
        self, feeds: list[Feed], contexts: list[Context], bounds: list[int], static: tuple[int, int] | None
    ) -> Packed:
        """`bounds` part the feeds by question. Tokens that only pad a `static` batch write to slot 0."""
        lengths = [len(feed.tokens) for feed in feeds]
        padding = (0, static[0] * static[1] - sum(lengths) if static else 0)
        ends = [len(context.slots) for context in contexts]
        columns = (
            [token for feed in feeds for token in feed.tokens],
            [place for end, length in zip(ends, lengths, strict=True) for place in range(end - length, end)],
            [slot for context in contexts for slot in context.own],
            np.arange(len(feeds)).repeat(lengths),
        )
        tokens, positions, slots, owners = self._tensor(np.pad(np.stack(columns), ((0, 0), padding)))
        embeddings = self.embed(tokens.clamp(min=0))
        if visual := [feed.visual for feed in feeds if feed.visual is not None]:
            embeddings.masked_scatter_((tokens == VISUAL)[:, None], torch.cat(visual).to(embeddings.dtype))
        layer, spans = self.cache.layers[0], list(pairwise(bounds))
        own = [Family.causal(contexts[a:b], lengths[a:b]) for a, b in spans]
        cross = [Family.cross(memory.slots, sum(lengths[a:b])) for a, b in spans if (memory := contexts[a].memory)]
        steering = [context.steering for context in contexts if context.steering is not None]
        return Packed(
            embeddings,
            positions,
            slots,
            to_past=PackedAttention(own, layer, self.heads, self.bias, static),
            to_memory=PackedAttention(cross, layer, self.heads, None, static) if cross else None,
            steering=torch.stack(steering)[owners] if steering else None,
        )

    def _score(self, feeds: list[Feed], ends: list[int], hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The likeliest tokens, their scores, and those of the targets. The head runs only where a feed asked."""
        topped = [end - 1 for feed, end in zip(feeds, ends, strict=True) if feed.top]
        scored = [row for feed, end in zip(feeds, ends, strict=True) for row in range(end - len(feed.targets), end)]
        if not topped and not scored:
            return (hidden[:0, 0],) * 3
        scores = self.head(hidden[self._tensor(topped + scored)]).float().log_softmax(-1)
        best = scores[: len(topped)].topk(min(max([feed.top for feed in feeds]), scores.shape[1]))
        wanted = self._tensor([token for feed in feeds for token in feed.targets])
        return best.indices, best.values, scores[len(topped) :].gather(1, wanted[:, None]).flatten()

    def _tensor(self, integers: Sequence[int] | np.ndarray) -> Tensor:
        return send(integers, self.device, torch.int64)


def _size(feeds: Sequence[Feed]) -> int:
    return sum([len(feed.tokens) for feed in feeds])


def _divide(sizes: list[int], parts: int) -> list[list[int]]:
    """The indices of `sizes`, in at most so many parts of nearly equal sums."""
    found: list[list[int]] = [[] for _ in range(min(parts, len(sizes)))]
    sums = [0] * len(found)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        found[lightest := sums.index(min(sums))].append(index)
        sums[lightest] += sizes[index]
    return found


def _is_step(feed: Feed) -> bool:
    if len(feed.tokens) > 1 or not feed.context:
        return False
    return len((feed.context.memory or feed.context).slots) < GRAPH_KEYS
