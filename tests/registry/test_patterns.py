import contextlib
import fnmatch
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import refused

from trainer import Registry, UsageError
from trainer.registry.patterns import overlap, parse

TREE = {"a": {"b": 1, "bc": 2, "d": {"b": 3}}, "l": {"1": 4, "10": 5, "x[0]": 6}}


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("a.b", ["a.b"]),
        ("a.b*", ["a.b", "a.bc"]),
        ("a.*", ["a.b", "a.bc", "a.d"]),
        ("**.b", ["a.b", "a.d.b"]),
        ("a.**", ["a.b", "a.bc", "a.d.b"]),
        ("a.{bc,b}", ["a.b", "a.bc"]),
        ("{a.d,a}.b", ["a.b", "a.d.b"]),
        ("a.{b{,c}}", ["a.b", "a.bc"]),
        ("l.1", ["l.1"]),
        ("l.x[0]", ["l.x[0]"]),
        ("l.?", []),
    ],
)
def test_matches_come_depth_first_in_insertion_order(pattern, paths):
    assert list(Registry(TREE).select(pattern)) == paths


@pytest.mark.parametrize("pattern", ["", "a..b", "a.{b", "a}", "a<b", "a<>", "a<b>c", "x" * 1001, "{a,b}" * 20])
def test_malformed_or_oversized_patterns_are_refused(pattern):
    with refused("pattern"):
        parse(pattern)


def test_many_stars_do_not_backtrack():
    path = ".".join(["a" * 60] * 60)
    assert not parse("**.a*." * 40 + "b").matches(path)
    assert not parse("*a" * 50 + "b").matches("a" * 5000)


def naive(tree, parts, prefix=""):
    def fits(parts, names):
        if not parts:
            return not names
        if parts[0] == "**":
            return any(fits(parts[1:], names[i:]) for i in range(len(names) + 1))
        choices = parts[0].strip("{}").split(",")
        return bool(names) and any(fnmatch.fnmatchcase(names[0], c) for c in choices) and fits(parts[1:], names[1:])

    found = {}
    for name, value in tree.items():
        is_branch = isinstance(value, dict)
        if fits(parts, (prefix + name).split(".")) and not (is_branch and parts[-1] == "**"):
            found[prefix + name] = value
        if is_branch:
            found |= naive(value, parts, prefix + name + ".")
    return found


names = st.sampled_from(["a", "b", "ab"])
paths = st.lists(names, min_size=1, max_size=3)
patterns = st.lists(names | st.sampled_from(["*", "**", "a*", "*b", "{a,ab}"]), min_size=1, max_size=4)
EVERY_PATH = [".".join(parts) for depth in range(1, 8) for parts in itertools.product(["a", "b", "ab"], repeat=depth)]
edits = st.tuples(paths, st.sampled_from(["value", "branch", "remove", "through the registry"]))


@given(st.lists(edits, max_size=25), st.lists(patterns | paths, min_size=1, max_size=6))
def test_the_cached_resolver_follows_every_edit(edits, questions):
    tree = {}
    registry = Registry(tree)
    for number, (path, kind) in enumerate(edits):
        holder = tree
        for name in path[:-1]:
            if not isinstance(holder.get(name), dict):
                holder[name] = {}
            holder = holder[name]
        if kind == "through the registry":
            registry[".".join(path)] = number
            assert holder[path[-1]] == number
        elif kind == "remove":
            holder.pop(path[-1], None)
        else:
            holder[path[-1]] = number if kind == "value" else {}
        for parts in [*questions, path]:
            text, expected = ".".join(parts), naive(tree, parts)
            assert list(registry.select(text).items()) == list(expected.items())
            if parse(text).is_literal:
                assert registry.get(text, "absent") is expected.get(text, "absent")


@given(patterns, patterns)
def test_patterns_overlap_just_when_a_match_of_one_is_or_holds_a_match_of_the_other(one, two):
    def matches(parts):
        return {path for path in EVERY_PATH if parse(".".join(parts)).matches(path)}

    def with_parents(found):
        return {".".join(path.split(".")[: depth + 1]) for path in found for depth in range(path.count(".") + 1)}

    first, second = matches(one), matches(two)
    assert overlap(".".join(one), ".".join(two)) == bool(first & with_parents(second) or second & with_parents(first))


@given(st.text("ab.*{},<> ", max_size=30) | st.text(max_size=30))
def test_any_text_gives_matches_or_a_clear_error(text):
    registry = Registry(TREE)
    with contextlib.suppress(UsageError):
        assert set(registry.select(text)) <= {"a", "a.d", "l", *registry}
        registry[text]
