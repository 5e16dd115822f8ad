"""BERTScore, from its authors' package."""

import numpy as np

from revise_vqatd.metrics.corpus import Corpus
from revise_vqatd.metrics.options import Unavailable
from revise_vqatd.metrics.tally import Array

DEFAULT_MODEL = "distilbert/distilbert-base-uncased"
_ROWS_AT_ONCE = 512


def bertscore(pairs: Corpus, model: str | None, layer: int | None) -> Array:
    """Each row's F1 against its best reference, without rescaling. An empty explanation scores 0."""
    try:
        from bert_score import BERTScorer
        from bert_score.utils import model2layers
    except ImportError as error:
        raise Unavailable("needs its package: pip install bert-score") from error
    model = model or DEFAULT_MODEL
    if layer is None:
        layer = model2layers.get(model, model2layers.get(model.rpartition("/")[2]))
    if layer is None:
        raise Unavailable(f"needs --bertscore-layer, because no tuned layer is known for {model}")
    try:
        scorer = BERTScorer(model_type=model, num_layers=layer)
    except (OSError, ValueError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise Unavailable(f"needs the model {model}, or another named by --bertscore-model: {reason}") from error
    scores = np.zeros(len(pairs))
    written = [row for row, pair in enumerate(pairs) if pair.explanation.strip()]
    for start in range(0, len(written), _ROWS_AT_ONCE):
        rows = written[start : start + _ROWS_AT_ONCE]
        _, _, f1 = scorer.score([pairs[row].explanation for row in rows], [list(pairs[row].references) for row in rows])
        scores[rows] = f1.numpy()
    return scores
