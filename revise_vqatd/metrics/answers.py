"""Whether an answer is right: the VQA evaluation's normalisation and accuracy."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

_AGREEMENT = 3
_ARTICLES = frozenset({"a", "an", "the"})
_NUMBERS = "zero one two three four five six seven eight nine ten"
_CONTRACTIONS = """
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't needn't oughtn't
    shan't shouldn't wasn't weren't won't wouldn't could've might've must've not've should've would've
    he'd he's how'd how'll how's it'd it'll someone'd someone'll someone's somebody'll somebody's something'd
    something'll that's there'd there're there's they'd they'll they're they've we've what'll what're what's what've
    when's where'd where's where've who'd who'll who's who've why'll why're why's you'd you'll you're you've
    ma'am o'clock y'all
"""
_SPELLINGS = {
    "none": "0",
    **{word: str(number) for number, word in enumerate(_NUMBERS.split())},
    **{word.replace("'", ""): word for word in _CONTRACTIONS.split()},
}
_SYMBOL_SPELLINGS = str.maketrans(
    {"’": "'", "\N{MINUS SIGN}": "-", "–": "-", "\N{FRACTION SLASH}": "/", "≤": "<=", "≥": ">=", "≠": "!="}
)
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_DELETED = re.compile(r"(?<=\d),(?=\d)|\.(?!\d)")
_VARIABLE = r"(?<![^\W\d])[a-z\u03b1-\u03c9](?![^\W\d])"
_OPERAND_START = rf"(?:[$€£]?\.?\d|[(√]|{_VARIABLE})"
_PUNCTUATION = re.compile(
    rf"""
      (?P<sign>
          (?<![^\s(\[{{,;:=<>+*/^×÷$€£]) - (?={_OPERAND_START})  # -5, -x
        | (?<=[^\W\d_]) [+-]+ (?![^\s,;)])                      # A+, O-, C++
      )
    | (?P<operator>
          !?[<>=]+
        | (?:(?<=[\d)])|(?<={_VARIABLE})) \ ?[+/]\ ? (?=-?{_OPERAND_START})  # x + 3, 1/2
      )
    | [;/\[\]"{{}}()+\\_\-@`,?!“”。、]
    """,
    re.VERBOSE,
)
_SPACED_SIGN = re.compile(r"(^|[(=<>,] ?)- ")


@lru_cache(maxsize=65_536)
def normalise(answer: str) -> str:
    """Fold case, punctuation, articles, number words and contractions. Only a blank answer becomes empty.

    Unlike the official evaluation, this keeps signs and operators: `-5` is not `5`, and `x > 3` is not `x < 3`.
    """
    text = unicodedata.normalize("NFKC", _SUPERSCRIPT.sub(r"^\g<0>", answer))
    text = " ".join(text.lower().translate(_SYMBOL_SPELLINGS).split())
    unspaced = _SPACED_SIGN.sub(r"\1-", _DELETED.sub("", text))
    words = [_SPELLINGS.get(word, word) for word in _PUNCTUATION.sub(_replace_punctuation, unspaced).split()]
    return " ".join([word for word in words if word not in _ARTICLES] or words or text.split())


def _replace_punctuation(match: re.Match[str]) -> str:
    """A sign stays attached to its operand, an operator becomes a token, and other punctuation separates words."""
    return match["sign"] or f" {match['operator'] or ''} "


def credit(answer: str | None, answers: Sequence[str] | None, choices: Sequence[str] | None = None) -> float:
    """From 0 to 1. A choice must match exactly; a free answer gets the official VQA accuracy.

    That is the mean of min(1, matches / 3) over the leave-one-out subsets of `answers`. With three gold answers or
    fewer no subset could reach 1, so the score is the fraction that match, as the formula also gives for four.
    """
    if not answer or not answer.strip() or not answers:
        return 0.0
    if choices:
        return float(answer in answers)
    gold_count = len(answers)
    match_count = list(map(normalise, answers)).count(normalise(answer))
    if gold_count <= _AGREEMENT:
        return match_count / gold_count
    omitting_match = match_count * min(_AGREEMENT, match_count - 1)
    omitting_other = (gold_count - match_count) * min(_AGREEMENT, match_count)
    return (omitting_match + omitting_other) / (_AGREEMENT * gold_count)


def is_right(answer: str | None, answers: Sequence[str] | None, choices: Sequence[str] | None = None) -> bool:
    """The e-ViL protocol's filter: at least one person gave this answer."""
    return credit(answer, answers, choices) > 0
