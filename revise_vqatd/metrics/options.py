"""What to measure, and where the slower metrics find what they need."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from revise_vqatd.errors import UserError

Protocol = Literal["evil", "scienceqa"]

METRICS: dict[str, dict[str, str]] = {
    "accuracy": {},
    "bleu": {"bleu1": "BLEU-1", "bleu2": "BLEU-2", "bleu3": "BLEU-3", "bleu4": "BLEU-4"},
    "meteor": {"meteor": "METEOR"},
    "rouge_l": {"rouge_l": "ROUGE-L"},
    "cider": {"cider": "CIDEr"},
    "spice": {"spice": "SPICE"},
    "bertscore": {"bertscore": "BERTScore"},
    "g_eval": {"g_eval": "G-Eval"},
}
"""Each metric that can be asked for, with the keys and titles of the explanation scores that it gives."""

TITLES = {key: title for scores in METRICS.values() for key, title in scores.items()}
QUICK = ("bleu", "rouge_l", "cider")
DEFAULTS: dict[Protocol, tuple[str, ...]] = {"evil": (*QUICK, "meteor"), "scienceqa": ("bleu", "rouge_l")}
METRIC_OPTIONS = {
    "corenlp": "spice",
    "bertscore_model": "bertscore",
    "bertscore_layer": "bertscore",
    "judge_url": "g_eval",
    "judge_model": "g_eval",
}
"""The fields of `Options` that configure one metric, and that metric."""


class Unavailable(Exception):
    """One metric cannot be computed. The message says what it needs, and the other metrics go on."""


@dataclass(frozen=True)
class Options:
    """How to score. Accuracy is always given, so `metrics=()` skips the explanations."""

    protocol: Protocol = "evil"
    metrics: Collection[str] | None = None
    """Names from `METRICS`. `None` is the protocol's defaults, and any metric that an option below configures."""
    seed: int = 0
    corenlp: Path | None = None
    bertscore_model: str | None = None
    bertscore_layer: int | None = None
    judge_url: str | None = None
    judge_model: str | None = None

    def __post_init__(self) -> None:
        if self.protocol not in DEFAULTS:
            raise UserError(f"unknown protocol {self.protocol!r}: choose from {', '.join(DEFAULTS)}")
        for name in self.metrics or ():
            if name not in METRICS:
                raise UserError(f"unknown metric {name!r}: choose from {', '.join(METRICS)}")
        for option, metric in self.get_configured_metrics().items():
            if self.metrics is not None and metric not in self.metrics:
                raise UserError(f"--{option.replace('_', '-')} has no effect unless --metric includes {metric}")
        if self.seed < 0:
            raise UserError(f"seed must be at least 0, not {self.seed}")

    def get_configured_metrics(self) -> dict[str, str]:
        """The entries of `METRIC_OPTIONS` whose option is set."""
        return {option: metric for option, metric in METRIC_OPTIONS.items() if getattr(self, option) is not None}

    def explanation_metrics(self) -> list[str]:
        """The metrics to compute on explanations, in the order of the papers' columns."""
        defaults = [*DEFAULTS[self.protocol], *self.get_configured_metrics().values()]
        wanted = defaults if self.metrics is None else self.metrics
        return [name for name, scores in METRICS.items() if scores and name in wanted]
