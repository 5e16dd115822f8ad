import pytest

from revise_vqatd import UserError, models
from revise_vqatd.data.runs import Run
from revise_vqatd.data.source import Source
from revise_vqatd.pipelines.tables import Experiment, rerun
from tests.support.files import questions, write_lines


@pytest.mark.usefixtures("ray")
@pytest.mark.slow
def test_table_1_fine_tunes_and_scores_under_the_papers_settings(blip2, tmp_path):
    rows = Source(write_lines(tmp_path / "rows.jsonl", questions(tmp_path, 8)))
    table = rerun(Experiment(1, "vqax", rows, rows, str(tmp_path / "lab"), blip2, scoring={"metrics": ["cider"]}))
    row, record = table["rows"]["ReVisE"], Run(str(tmp_path / "lab/revise")).record()
    assert (row["published"]["cider"], row["all"]["count"]) == (108.9, 8)
    assert row["subset"]["count"] == round(row["all"]["accuracy"] * 8 / 100)
    assert (record["settings"]["paper"], record["settings"]["beams"]) == (True, 5)
    assert models.find(record["model"]).trained


def test_table_6_is_refused_without_a_q_former(smolvlm, tmp_path):
    rows = Source(write_lines(tmp_path / "rows.jsonl", questions(tmp_path, 2)))
    with pytest.raises(UserError, match="give a BLIP-2"):
        rerun(Experiment(6, "vqax", rows, rows, str(tmp_path / "lab"), smolvlm))
