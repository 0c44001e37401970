"""The history of reported values stays small, even and exact."""

import json
import random

import pytest

from lightning_cmi._base.history import MAX_PERIODS, History
from lightning_cmi._base.stored import as_json


def points(history, key="a"):
    return list(zip(history.curves[key].updates, history.curves[key].values, strict=True))


@pytest.mark.parametrize(("last", "period"), [(256, 1), (257, 2), (1000, 4), (4097, 32)])
def test_it_keeps_the_first_report_and_the_last_of_each_period(last, period):
    history = History()
    for updates in range(1, last + 1):
        history.add(updates, {"a": 1 / updates})
    expected = sorted({1, *range(period, last, period), last})
    assert points(history) == [(updates, 1 / updates) for updates in expected]
    assert len(expected) <= MAX_PERIODS + 1


def test_a_rare_key_keeps_its_points_and_storing_changes_nothing():
    reports = sorted(random.Random(0).sample(range(10**6), 2000))
    rare = reports[::400]
    whole, resumed = History(), History()
    for count, updates in enumerate(reports):
        values = {"a": updates / 3} | ({"rare": 0.5} if updates in rare else {})
        whole.add(updates, values)
        resumed.add(updates, values)
        if count % 300 == 0:
            resumed.load(json.loads(as_json(resumed.as_stored())))
    assert points(resumed) == points(whole) and 128 < len(points(whole)) <= MAX_PERIODS + 1
    assert list(resumed.curves["rare"].updates) == rare


def test_a_second_report_of_a_step_replaces_the_first():
    history = History()
    history.add(1, {"a": 0.1})
    history.add(2, {"a": 0.2, "withdrawn": 0.9})
    history.add(2, {"a": 0.3})
    assert list(history.curves) == ["a"] and points(history) == [(1, 0.1), (2, 0.3)]
