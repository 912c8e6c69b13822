import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Script, refused, small_run, watch

from trainer import Registry, UsageError
from trainer.scheduling.conditions import Condition
from trainer.scheduling.intervals import interval


@pytest.mark.parametrize(
    ("when", "values", "steps"),
    [
        ("shared.x > 2", [1, 3, 2, 4], [2, 4]),
        ("1 < shared.x <= 3 and not shared.x == 2", [1, 3, 2, 4], [2]),
        ("new_max(shared.x)", [1, 3, 3, float("nan"), 4], [1, 2, 5]),
        ("new_min(shared.x)", [float("nan"), 3, 4, 2], [2, 4]),
        ("plateau(shared.x, 2)", [3, 3, 4, 5, 5, 1, 2], [3, 5]),
        ("plateau(shared.x, 2, mode='max')", [3, 4, 4, 1], [4]),
        ("repeated(shared.x > 0, 2)", [1, 0, 1, 1, 1], [4, 5]),
        ("shared.x == 'go' OR shared.x == \"run\"", ["go", "no", "run"], [1, 3]),
        # The plateau counts on, though the `and` is decided before it is reached.
        ("shared.x > 8 and plateau(shared.x, 3)", [1, 2, 3, 9], [4]),
    ],
)
def test_when_is_tested_as_its_keys_are_written(when, values, steps):
    run = small_run()
    seen = watch(run, when=when)
    run.add_hook(Script("shared.x", values), every="1 step")
    run.fit(steps=len(values))
    assert seen == steps


def test_terms_advance_once_for_each_value_however_often_they_are_tested():
    run = small_run()
    often, seldom = (watch(run, when="plateau(shared.x, 2)", every=every) for every in ("1 step", "10 steps"))
    run.add_hook(Script("shared.x", [1]), every="3 steps")
    run.fit(steps=20)
    assert (often, seldom) == ([9, 15], [10, 20])


def test_a_key_not_yet_written_makes_its_term_false():
    registry = Registry()
    assert [Condition(t).test(registry) for t in ("a < 1", "a != 1", "not a < 1", "new_max(a)")] == [
        False,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = 1", "use == to compare"),
        ("a >", "column 4"),
        ("plato(a, 3)", "did you mean plateau"),
        ("plateau(a, 0)", "count of 1 or more"),
        ("plateau(a, 1, mode='up')", '"min" or "max"'),
        ("__import__('os').system('true')", "cannot read"),
        ("(" * 40 + "a" + ")" * 40, "nested over 32"),
        ("not " * 400 + "a", "nested over 32"),
        ("a or " * 500 + "a", "at most 2000"),
    ],
)
def test_a_bad_condition_says_where(text, message):
    with refused(message):
        Condition(text)


words = [
    "a",
    "b",
    "1",
    "-2.5",
    "'x'",
    "(",
    ")",
    ",",
    "<",
    "==",
    "=",
    "and",
    "or",
    "not",
    "plateau(",
    "repeated(",
    "new_max(",
    "mode",
    "none",
]


@given(st.lists(st.sampled_from(words), max_size=12).map(" ".join) | st.text(max_size=30))
def test_any_condition_gives_a_truth_or_a_clear_error(text):
    with contextlib.suppress(UsageError):
        condition, registry = Condition(text), Registry({"a": 1})
        condition.observe(["a"], registry)
        assert condition.test(registry) in (True, False)


logic = st.recursive(
    st.sampled_from(["a < 2", "b >= a", "a == 3", "0 < b < 2"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from([" and ", " or ", " and not "]), inner).map("".join) | inner.map("({})".format)
    ),
)


@given(logic, st.integers(0, 3), st.integers(0, 3))
def test_precedence_is_pythons(text, a, b):
    assert Condition(text).test(Registry({"a": a, "b": b})) == eval(text)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("50 steps", (50, "steps")),
        ("1 Epoch", (1, "epochs")),
        ("step", (1, "steps")),
        ("1,000 steps", (1000, "steps")),
        ("30s", (30, "seconds")),
        (" 1.5 min ", (90, "seconds")),
    ],
)
def test_intervals(text, parsed):
    assert interval(text)[:2] == parsed


@pytest.mark.parametrize(
    "text", [5, "5", "0 steps", "-1 steps", "1.5 epochs", "1,5 min", "2 epoks", "2 stop", "9" * 400 + " s"]
)
def test_a_bad_interval_is_refused(text):
    with refused():
        interval(text, events=True)


@given(st.text("0123456789.,_ stepochmin", max_size=12) | st.text(max_size=12))
def test_any_interval_is_positive_or_refused(text):
    with contextlib.suppress(UsageError):
        parsed = interval(text, events=True)
        assert parsed.size > 0 or parsed.text == parsed.unit
