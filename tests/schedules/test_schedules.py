import numpy as np
import pytest

from trainer import ConfigError, Params, learners
from trainer import schedules as s

ONE = s.Constant.Params()


@pytest.mark.parametrize(
    ("cls", "fields", "name"),
    [
        (s.Linear, {"start": (5, 1), "limit": (5, 0)}, "limit"),
        (s.Exponential, {"limit": (5, 0)}, "limit"),
        (s.Cosine, {}, "total_steps"),
        (s.LinearRampupCosineDecay, {"warmup_steps": 9, "decay_end": 9}, "decay_end"),
        (
            s.LinearRampupCosineDecay,
            {"warmup_steps": 9, "decay_start": 3, "decay_end": 20},
            "decay_start",
        ),
        (s.LinearRampupExponentialDecay, {"decay_end": 9, "min_ratio": 0}, "min_ratio"),
        (s.PiecewiseConstant, {"boundaries": [4, 4], "values": [1, 2, 3]}, "boundaries"),
        (s.PiecewiseConstant, {"boundaries": [4], "values": [1]}, "values"),
        (s.LinearRampupPiecewiseConstant, {"boundaries": [], "values": []}, "boundaries"),
        (s.PiecewiseSchedule, {"boundaries": [4], "schedules": [ONE]}, "schedules"),
        (s.CycleSchedule, {"steps": [4, 2], "schedules": [ONE]}, "steps"),
        (
            s.CycleSchedule,
            {"steps": [4], "schedules": [s.Linear.Params()]},
            r"schedules\[0\].limit",
        ),
    ],
)
def test_impossible_settings_are_refused_by_their_full_name(cls, fields, name):
    learner = learners.Learner.Params()
    learner.optimizer.lr_schedule = Params(cls, **fields)
    with pytest.raises(ConfigError, match=rf"^optimizer\.lr_schedule\.{name}\b"):
        learner.Instantiate()


@pytest.mark.quick
def test_zero_is_a_value_like_any_other():
    schedule = s.PiecewiseConstant(boundaries=[2, 4], values=[1, 0, 3])
    np.testing.assert_array_equal(schedule.value_at(np.arange(6)), [1, 1, 0, 0, 3, 3])


def test_the_decay_starts_where_the_warm_up_ends():
    schedule = s.LinearRampupCosineDecay(warmup_steps=2, decay_end=4, min_ratio=0.2)
    np.testing.assert_allclose(schedule.value_at(np.arange(6)), [0, 0.5, 1, 0.6, 0.2, 0.2], 1e-6)


def test_steps_beyond_float32s_integers_still_count():
    schedule = s.Linear(start=(10**9, 0), limit=(10**9 + 4, 1))
    assert schedule.value_at(10**9 + 1) == 0.25
