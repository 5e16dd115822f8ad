import pytest

from revise_vqatd.revise.mining import fault

ROW = {
    "question": "What animal is this?",
    "answer": "Giraffe",
    "explanation": "it has a long neck and brown spots",
    "confidence": 0.95,
    "stopped": "confident",
    "steps": [{"answer": "Giraffe"}],
    "error": None,
}
CORRECTED = {"steps": [{"answer": "horse"}, {"answer": "Giraffe"}], "confidence": 0.1}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"error": "broken image: cut short"}, "error"),
        ({"truncated": None}, None),
        ({"truncated": True}, "truncated"),
        ({**CORRECTED, "answers": ["giraffe"], "truncated": True}, "truncated"),
        ({"answer": ""}, "empty answer"),
        ({"confidence": 0.4}, "low confidence"),
        ({**CORRECTED, "stopped": "cycle"}, "unsettled"),
        ({"explanation": " . "}, "empty explanation"),
        ({"explanation": "it has spots and spots and spots and spots"}, "explanation loops"),
        ({"explanation": "it is in the picture"}, "explanation restates the question or answer"),
        ({"explanation": "the image shows a group of giraffes."}, "explanation restates the question or answer"),
        ({"stopped": "answered", "explanation": "It has a long neck. So it has a long neck."}, None),
        ({"stopped": "answered", "steps": [{"answer": ""}, {"answer": "Giraffe"}], "answers": ["giraffe"]}, None),
        ({**CORRECTED, "answers": ["giraffe"]}, None),
        ({**CORRECTED, "answers": ["zebra"]}, "wrong answer"),
        ({"answers": ["giraffe"]}, "right from the start"),
    ],
)
def test_why_a_row_is_dropped(changes, reason):
    assert fault(ROW | changes) == reason
