"""Maps gold answers that are given as an index, a letter or in another letter case to the text of their choice.

Parse a table's cell with `cells.answers` first. Where all rows are at hand, call `resolve_gold_column`: one row
seldom shows whether indices start at 0 or at 1.
"""

import re
import reprlib
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

Texts = Sequence[str] | None

LETTER = re.compile(r"\(?([A-Za-z])[.):]?")
LETTER_WITH_TEXT = re.compile(r"\(?([A-Za-z])[.):]\s*(.+)", re.DOTALL)
INDEX = re.compile(r"([0-9]{1,3})(?:\.0+)?")
NUMBER = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?")
NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
ARTICLE_OR_PERIOD = re.compile(r"^(?:an?|the) |(?<=\w)\.$")
LIST_PUNCTUATION = re.compile(r"""[\s\[\]|,'"]""")
MAX_STRAY_NUMBERS = 2
"""Up to this many numbers that are not among their numeric choices are wrong gold, not a column of indices."""


class GoldAnswerError(ValueError):
    """The gold answers of the row at `row_index` cannot be mapped. The message follows the column's name."""

    def __init__(self, message: str, row_index: int) -> None:
        super().__init__(message)
        self.row_index = row_index


class _Answer(NamedTuple):
    row_index: int
    answer_index: int
    text: str
    choices: Sequence[str]

    def create_error(self, problem: str) -> GoldAnswerError:
        choices = reprlib.repr(list(self.choices))
        return GoldAnswerError(f"has {reprlib.repr(self.text)} for the choices {choices}: {problem}", self.row_index)


def resolve_gold_column(answers: Sequence[Texts], choices: Sequence[Texts]) -> list[list[str] | None]:
    """Each row's `answers` as the text of its `choices`. Raises GoldAnswerError for the first ambiguous row.

    A row without choices is unchanged. If one of a row's answers is a choice's text, its others may be free text.
    """
    rows = [None if row is None else list(row) for row in answers]
    matched: list[_Answer] = []
    unmatched: list[_Answer] = []
    for row_index, (row, row_choices) in enumerate(zip(rows, choices, strict=True)):
        if not row or not row_choices:
            continue
        row[:] = _match_whole_cell(row, row_choices) or row
        row_answers = [_Answer(row_index, index, text, row_choices) for index, text in enumerate(row) if text.strip()]
        matches = [(answer, match) for answer in row_answers if (match := _match_text(answer)) is not None]
        for answer, match in matches:
            row[answer.answer_index] = match
            matched.append(answer)
        if not matches:
            unmatched += row_answers
    for answer, choice in _resolve_labels(unmatched, matched):
        (rows[answer.row_index] or [])[answer.answer_index] = choice
    return rows


def _match_whole_cell(answers: list[str], choices: Sequence[str]) -> list[str] | None:
    """The choice that was parsed as a list only because it looks like one, such as `[0, 1]` or `a|b`."""
    if all(answer in choices for answer in answers):
        return None
    content = LIST_PUNCTUATION.sub("", "".join(answers))
    list_like = (choice for choice in choices if choice.startswith("[") or "|" in choice)
    matches = [choice for choice in list_like if LIST_PUNCTUATION.sub("", choice) == content]
    return matches if len(matches) == 1 else None


def _fold_case(text: str) -> str:
    return " ".join(text.casefold().split())


def _normalize_text(text: str) -> str | Decimal:
    text = ARTICLE_OR_PERIOD.sub("", _fold_case(text))
    if text in NUMBER_WORDS:
        return Decimal(NUMBER_WORDS.index(text))
    return Decimal(text) if NUMBER.fullmatch(text) else text


def _match_text(answer: _Answer) -> str | None:
    if answer.text in answer.choices:
        return answer.text
    for normalize in (_fold_case, _normalize_text):
        key = normalize(answer.text)
        matches = {choice for choice in answer.choices if normalize(choice) == key}
        if matches and (letter_choice := _select_by_letter(answer)) is not None:
            matches.add(letter_choice)
        if len(matches) > 1:
            raise answer.create_error("it fits several. Write the choice's exact text")
        if matches:
            return matches.pop()
    return None


def _select_choice(answer: _Answer, index: int) -> str | None:
    return answer.choices[index] if 0 <= index < len(answer.choices) else None


def _select_by_letter(answer: _Answer) -> str | None:
    """For `B`, `(b)` or `B.`, and for `B. blue` if the letter and the text agree."""
    text = answer.text.strip()
    if not (label := LETTER.fullmatch(text) or LETTER_WITH_TEXT.fullmatch(text)):
        return None
    choice = _select_choice(answer, ord(label[1].upper()) - ord("A"))
    if choice is not None and label.re is LETTER_WITH_TEXT and _normalize_text(label[2]) != _normalize_text(choice):
        return None
    return choice


def _select_by_label(answer: _Answer, index_base: int) -> str | None:
    if index := INDEX.fullmatch(answer.text.strip()):
        return _select_choice(answer, int(index[1]) - index_base)
    return _select_by_letter(answer)


def _resolve_labels(unmatched: list[_Answer], matched: list[_Answer]) -> list[tuple[_Answer, str]]:
    """Reads `unmatched` as letters or indices, and `matched` too if the whole column is labels."""
    if not unmatched:
        return []
    for answer in unmatched:
        if _select_by_label(answer, 0) is None and _select_by_label(answer, 1) is None:
            raise answer.create_error("it is not the text, the letter or the index of one")
    if len(unmatched) <= max(len(matched), MAX_STRAY_NUMBERS) and all(map(_is_number_among_numbers, unmatched)):
        raise unmatched[0].create_error("it is not one of these numbers, and no other row shows that it is an index")
    index_bases = _find_index_bases(unmatched)
    if not index_bases:
        answer = next(answer for answer in unmatched if _select_by_label(answer, 0) is None)
        raise answer.create_error("it counts from 1, but other rows count from 0. Write the choice's text")
    label_kinds = {_is_index(answer) for answer in unmatched}
    conflicts = [
        answer
        for answer in matched
        if _is_index(answer) in label_kinds
        and any(_select_by_label(answer, base) not in (None, _match_text(answer)) for base in index_bases)
    ]
    labels = unmatched
    if conflicts:
        # Numeric or one-letter choices match a label by chance. A few typos must not shift a column of texts.
        labels = unmatched + matched
        index_bases = _find_index_bases(labels)
        if not index_bases or len(conflicts) >= len(unmatched):
            raise unmatched[0].create_error(
                f"it can only be an index or a letter, but another row's {conflicts[0].text!r} is also a choice's "
                "text. Write the choice's text in every row"
            )
    if len(index_bases) > 1 and (indices := list(filter(_is_index, labels))):
        raise indices[0].create_error("no row shows whether indices start at 0 or at 1. Write the choice's text")
    return [(answer, _select_by_label(answer, index_bases[0]) or "") for answer in labels]


def _is_index(answer: _Answer) -> bool:
    return bool(INDEX.fullmatch(answer.text.strip()))


def _is_number_among_numbers(answer: _Answer) -> bool:
    return _is_index(answer) and any(isinstance(_normalize_text(choice), Decimal) for choice in answer.choices)


def _find_index_bases(answers: list[_Answer]) -> list[int]:
    return [base for base in (0, 1) if all(_select_by_label(answer, base) is not None for answer in answers)]
