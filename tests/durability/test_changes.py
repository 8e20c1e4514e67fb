"""A resume with another config: what is applied, what is refused, and `--reset`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import trainer
from tests import helpers
from tests.durability import toy
from trainer.runs.workdir import Workdir


def saved(step, name):
    return Workdir("run").store.open(step).read_to_host([name])[name]


@pytest.mark.quick
def test_a_new_rate_is_printed_applied_and_recorded(finished, capsys):
    toy.train("num_steps=21", "learner.optimizer.learning_rate=0.001")
    assert "changed learner.optimizer.learning_rate: 0.01 -> 0.001" in capsys.readouterr().err
    assert helpers.rows("run")[-1]["learning_rate"] == pytest.approx(0.001)
    assert json.loads(Path("run/run.json").read_text())["launches"][-1]["changes"] == {
        "num_steps": {"old": 20, "new": 21},
        "learner.optimizer.learning_rate": {"old": 0.01, "new": 0.001},
    }
    assert saved(21, "slots/w/count") == 21
    assert np.all(saved(21, "slots/w/variance") >= 0.99 * saved(20, "slots/w/variance"))


def test_batch_size_mesh_and_precision_may_change(finished):
    toy.train("num_steps=22", "batch_size=16", "mesh.mdl=2", "precision=float16")
    assert toy.manifest()["run"]["progress"]["position"] == 20 * 8 + 2 * 16
    assert json.loads(Path("run/run.json").read_text())["launches"][-1]["mesh"]["mdl"] == 2
    assert toy.train("num_steps=23").step == 23


@pytest.mark.parametrize(
    ("change", "named", "fix"),
    [
        ("model.dim=16", "model.dim: 8 -> 16", "another --workdir"),
        ("model.meaning=other", "model.meaning: plain -> other", "another --workdir"),
        ("learner.optimizer=Lion", "learner.optimizer: Adam -> Lion", "--reset optimizer."),
        ("learner.ema.decay=0.9", "learner.ema: null -> Ema", "--reset optimizer."),
        ("seed=1", "seed: 0 -> 1", "--reset data."),
        ("data.size=99", "data.size: 100 -> 99", "--reset data."),
        ("num_steps=10", "num_steps: 20 -> 10", "Raise num_steps"),
        ("init_from.path=other", "init_from: null -> InitFrom", "init_from=null"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(finished, change, named, fix):
    before = toy.contents()
    with pytest.raises(trainer.ConfigError) as refusal:
        toy.train(change)
    assert named in str(refusal.value)
    assert fix in str(refusal.value)
    assert toy.contents() == before


def test_text_is_recognised_by_its_content():
    words = ["data=Text", "data.seq_len=8", "num_steps=30", "log_every=1", "checkpoint.every=17"]
    toy.train(*words, f"data.path={helpers.text_file()}", stop_at=2)
    file = Path("text.txt").rename("moved.txt")
    assert toy.train(*words, f"data.path={file}", stop_at=3).step == 3
    with pytest.raises(trainer.ConfigError, match=r"data.seq_len: 8 -> 4\n.*--reset data"):
        toy.train(words[0], "data.seq_len=4", f"data.path={file}")
    toy.flip(file)
    with pytest.raises(trainer.ConfigError, match=r"data.path(.|\n)*--reset data"):
        toy.train(*words, f"data.path={file}")


def test_a_longer_run_shows_the_jump_in_its_rate_and_what_holds_it(capsys):
    schedule = "learner.optimizer.lr_schedule"
    words = [f"{schedule}=LinearRampupCosineDecay", f"{schedule}.decay_end=${{num_steps}}"]
    words += [f"{schedule}.warmup_steps=0", f"{schedule}.decay_start=0", f"{schedule}.min_ratio=0"]
    toy.train(*words, stop_at=10)
    shutil.copytree("run", "held")
    shutil.copytree("run", "lower")
    lower = ["num_steps=30", "learner.optimizer.learning_rate=0.001"]
    toy.train(*words, *lower, workdir="lower", stop_at=11)
    assert "from 0.0005 to 0.00075" in capsys.readouterr().err
    toy.train(*words, "num_steps=30", stop_at=11)
    hold = re.search(r"from 0.005 to 0.0075 .* add: (.*)", capsys.readouterr().err)[1]
    assert hold == f"{schedule}.decay_end=20"
    toy.train(words[0], *words[2:], "num_steps=30", "log_every=1", hold, workdir="held", stop_at=11)
    assert helpers.rows("held")[-1]["learning_rate"] == pytest.approx(0.005)


def test_a_reset_restarts_the_slots_once_and_not_the_schedule(finished, capsys):
    toy.train("num_steps=30", reset=["optimizer"], stop_at=22)
    assert (saved(22, "slots/w/count"), saved(22, "counters/updates")) == (2, 22)
    toy.train("num_steps=30", "peak_flops=1e12", reset=["optimizer"], stop_at=24)
    assert "To reset again here, use --reset optimizer@22" in capsys.readouterr().err
    assert saved(24, "slots/w/count") == 4
    with pytest.raises(trainer.ConfigError, match="resumes from step 24"):
        toy.train("num_steps=30", reset=["optimizer@22"])
    for stop in (25, 26):
        toy.train("num_steps=30", reset=["optimizer@24"], stop_at=stop)
    assert saved(26, "slots/w/count") == 2


def test_resets_allow_another_optimizer_and_seed(finished):
    words = ["num_steps=21", "learner.optimizer=Lion", "seed=1"]
    with pytest.raises(trainer.ConfigError, match="--reset optimizer,data"):
        toy.train(*words, reset=["data"])
    toy.train(*words, reset=["optimizer", "data"])
    assert toy.manifest()["run"]["progress"]["position"] == 8
    # Lion moves every weight by exactly the rate.
    np.testing.assert_allclose(abs(saved(21, "variables/w") - saved(20, "variables/w")), 0.01, 1e-4)


@pytest.mark.parametrize(("reset", "message"), [("optimizer", "nothing to"), ("dat", "mean data")])
def test_a_reset_that_cannot_apply_is_refused(reset, message):
    with pytest.raises(trainer.ConfigError, match=message):
        toy.train(reset=[reset])
    assert not Path("run").exists()
