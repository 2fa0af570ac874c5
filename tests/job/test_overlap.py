"""allow_overlap lets training examples be scored, and says so beside every score."""

import re
from pathlib import Path

import numpy as np
import pytest

from support import command, fit, table
from tapetrain import InputError

DATA = table(200)
MOSTLY_THE_SAME = {key: values[20:] for key, values in DATA.items()}


def test_every_line_with_a_score_says_so(capsys):
    result = fit("mlp", DATA, validation=MOSTLY_THE_SAME, allow_overlap=True, epochs=2, lr=0.05, gate="val_loss<9")
    lines = [line for line in capsys.readouterr().out.splitlines() if re.search(r"val_loss[ =<]+\d|^Beside", line)]
    assert len(lines) == 6
    assert all("may include training examples" in line for line in lines)
    assert "may include training examples" in result["verdicts"][0]["headline"]
    assert not any(verdict["tone"] == "good" for verdict in result["verdicts"])
    assert "may include training examples" in Path("out/output/data/report.html").read_text()
    assert command("compare", "out") == 0
    assert "may include training examples" in capsys.readouterr().err
    with pytest.raises(InputError, match="allow_overlap was true and is false"):
        fit("mlp", DATA, validation=MOSTLY_THE_SAME, epochs=3, lr=0.05)


def test_a_holdout_is_never_flagged_and_a_resume_may_come_to_allow_overlap(capsys):
    fit("mlp", DATA, validation_split=0.2)
    assert fit("mlp", DATA, validation_split=0.2, allow_overlap=True, epochs=2)["resumed_from_step"]
    assert "may include" not in capsys.readouterr().out


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_quick_check_finds_copies_too(split, from_disk):
    new = table(50, seed=1)
    mixed = {key: np.concatenate([values[:30], new[key]]) for key, values in DATA.items()}
    ours, clean = (
        fit("mlp", DATA, output=output, check="quick", **{split: given})["final"]
        for output, given in (("mixed", mixed), ("clean", new))
    )
    assert ours == pytest.approx(clean)
