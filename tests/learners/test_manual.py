import re
from pathlib import Path

import pytest

from trainer import optimizers, schedules

PAGE = (Path(__file__).parents[2] / "docs" / "optimizers.md").read_text(encoding="utf-8")


def test_every_rule_and_schedule_is_in_the_reference():
    names = [*optimizers.__all__, *schedules.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", PAGE)] == []


def test_the_python_examples_run():
    names = {"__name__": __name__}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["variables"].ngram.tolist() == pytest.approx([0.999] * 3)
    assert names["w"].value.tolist() == pytest.approx([0.9, 1.9], abs=1e-5)
