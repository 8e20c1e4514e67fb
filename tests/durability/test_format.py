"""Format 1. Every release must resume `format_1/run`, so that folder is never written again."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainer
from tests import helpers
from tests.durability import toy

FIXTURE = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


def magnitudes(workdir, **options):
    variables = trainer.load_variables(workdir, **options)
    return {path: np.abs(np.float64(array)).sum() for path, array in variables.items()}


@pytest.mark.quick
def test_a_workdir_of_version_1_resumes():
    shutil.copytree(FIXTURE / "run", "run")
    assert magnitudes("run") == pytest.approx(EXPECTED["at_step_5"], rel=1e-12)
    helpers.train(["run", f"data.path={FIXTURE / 'text.txt'}"])
    (resume,) = helpers.events("run", "resume")
    assert [change.partition(":")[0] for change in resume["changes"]] == ["data.path"]
    assert helpers.rows("run") == toy.rounded(EXPECTED["rows"], 1e-4)
    assert magnitudes("run") == pytest.approx(EXPECTED["at_step_12"], rel=1e-4)
    assert magnitudes("run", ema=True) == pytest.approx(EXPECTED["average_at_step_12"], rel=1e-4)


def test_the_docs_name_every_field_of_a_manifest(finished):
    manifest, page = toy.manifest(), (helpers.ROOT / "docs/format.md").read_text()
    fields = [*manifest, *manifest["run"], *manifest["run"]["progress"]]
    fields += [*manifest["run"]["launches"][0], *json.loads(Path("run/run.json").read_text())]
    assert [field for field in fields if f"`{field}`" not in page] == []


def test_a_newer_workdir_is_refused(finished):
    file = Path("run/run.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "format_version": 2}))
    before = toy.contents()
    for action in (toy.train, lambda: trainer.load_variables("run")):
        with pytest.raises(trainer.ConfigError, match=r"format version 2.*Upgrade"):
            action()
    assert toy.contents() == before


def test_reading_unpickles_nothing_and_needs_none_of_the_models_code(finished):
    script = """
import sys, trainer
seen = []
sys.addaudithook(lambda event, _: seen.append(event) if event == "pickle.find_class" else None)
variables = trainer.load_variables("run")
print(seen, "tests.durability.toy" in sys.modules, type(variables["w"]).__name__)
"""
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {str(helpers.ROOT)!r}){script}",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "[] False ndarray\n"
