import io
from pathlib import Path

import pytest
from PIL import Image

from revise_vqatd import Result, Step, UserError
from revise_vqatd.data.runs import Run
from revise_vqatd.report import pictures, survey
from revise_vqatd.report.page import write_report
from tests.support.command import run
from tests.support.files import encode, picture, write_run

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)'
CORNER = [1.0, 0, 0, 0]


def row(number, image, **given):
    steps = [{"answer": "dog", "explanation": "it barks", "attention": CORNER}]
    return {
        "id": f"{number:05}",
        "image": image,
        "question": "What?",
        "explanation": "it barks",
        "steps": steps,
    } | given


def test_the_page_stands_alone_filters_its_rows_and_keeps_markup_as_text(page, tmp_path):
    picture(0).save(image := tmp_path / f"{MARKUP}.png")
    changed = [
        {"answer": "cat", "explanation": MARKUP},
        {"answer": "dog", "attention": CORNER, "box": [0, 0, 0.5, 0.5]},
    ]
    rows = [
        row(0, str(image), question=MARKUP, steps=changed, confidence=0.4),
        row(1, str(image)),
        row(2, None, confidence=0.1, stopped="limit"),
        row(3, str(tmp_path / "gone.png"), error=f"missing image: {MARKUP}", steps=None, answer=None, confidence=None),
    ]
    write_run(str(tmp_path / "run"), rows, rows_per_file=3)
    page.goto(Path(run("report", tmp_path / "run").stdout.strip()).as_uri())
    cards = page.locator("article:visible")
    assert cards.count() == 4
    assert cards.first.locator("h3").text_content() == MARKUP
    assert f"{MARKUP}.png" in cards.first.locator("small").text_content()
    assert page.locator("#errors tr").inner_text().split() == ["missing", "image", "1"]
    assert [line.split()[-1] for line in page.locator("#convergence tr").all_inner_texts()] == ["1", "1", "1"]
    for kind, wanted in (("changed", "00000"), ("error", "00003")):
        page.select_option("#kind", kind)
        assert wanted in cards.text_content()
    page.select_option("#kind", "")
    page.fill("#least", "0.9")
    assert "00001" in cards.text_content()
    assert [url for url in page.requests[1:] if not url.startswith("data:")] == []


def test_a_large_run_is_sampled_and_its_rare_rows_are_still_shown(tmp_path, monkeypatch):
    rows = [row(n, None, **({"error": "broken image: x"} if n % 100 == 0 else {})) for n in range(4000)]
    write_run(str(tmp_path / "run"), rows, rows_per_file=100)
    monkeypatch.setattr(survey, "SURVEYED_ROWS", 1000)
    text = Path(write_report(str(tmp_path / "run"), rows=8)).read_text()
    assert "from a sample of" in text
    assert "4,000" in text
    assert 8 <= text.count("<article") <= 10
    assert text.count("broken image: x") >= 2


def test_a_run_in_which_every_row_failed_has_a_report(tmp_path):
    write_run(str(tmp_path / "run"), [row(0, None, error="empty image: x", steps=None, confidence=None)], 1)
    assert "empty image" in Path(write_report(str(tmp_path / "run"))).read_text()
    with pytest.raises(UserError, match="not a run"):
        write_report(str(tmp_path))
    with pytest.raises(UserError, match=r"must end in \.html"):
        write_report(str(tmp_path / "run"), str(tmp_path / "run/run.json"))


def test_the_heat_lies_where_the_attention_is():
    top_right = (0.0, 1.0, 0.0, 0.0)
    result = Result("What?", "dog", "it barks", 1, (Step("dog", "it barks", 1, attention=top_right),), "confident")
    sheet = Image.open(io.BytesIO(pictures.strip(encode(Image.new("RGB", (200, 200), "grey")), result, "Attention")))
    left, top = pictures.MARGIN, 2 * pictures.MARGIN + 2 * pictures.LINE
    reds = [sheet.getpixel((left + x, top + y))[0] for y in (10, 190) for x in (10, 190)]
    assert reds[1] > 150 > 100 > max(reds[0], *reds[2:])


def test_an_unfinished_run_says_so_and_a_changed_image_is_not_shown(tmp_path):
    picture(0).save(image := tmp_path / "0.png")
    write_run(output := str(tmp_path / "run"), [row(0, str(image))], rows_per_file=1)
    Run(output).save({"counts": {"rows": 1, "remaining": 1234}})
    assert "--photo: url(" in Path(write_report(output)).read_text()
    picture(1).save(image)
    html = Path(write_report(output)).read_text()
    assert "--photo: url(" not in html
    assert "0.png (has changed since it was annotated)" in html
    assert 'rows remaining</dt><dd class="bad">1,234<' in html


def test_gold_that_was_stored_as_a_letter_is_graded_by_its_choice(tmp_path):
    write_run(str(tmp_path), [row(0, None, choices=["cat", "dog"], answers=["B"])], rows_per_file=1)
    assert survey.survey(Run(str(tmp_path)), 1, 0).accuracy == 1
