"""The pattern language. It is matched by an automaton over path segments, so no pattern takes exponential time."""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from trainer.core.errors import UsageError
from trainer.core.names import canonical_spelling, normalize_name

MAX_LENGTH = 1000
MAX_ALTERNATIVES = 256

States = frozenset[tuple[int, int]]  # (alternative, segments matched)


@dataclass(frozen=True)
class _Segment:
    """The part of a pattern between two dots."""

    pieces: tuple[str, ...]  # the literal text between stars; empty for `**`
    tags: frozenset[str] = frozenset()

    def fits(self, name: str) -> bool:
        """Returns whether `name` matches, whatever its tags."""
        if len(self.pieces) == 1:
            return name == self.pieces[0]
        first, *middle, last = self.pieces
        position = len(first)
        end = len(name) - len(last)
        if position > end or not name.startswith(first) or not name.endswith(last):
            return False
        for piece in middle:
            position = name.find(piece, position, end)
            if position < 0:
                return False
            position += len(piece)
        return True

    def may_equal(self, other: "_Segment") -> bool:
        """Returns whether some name could match both segments."""
        for literal, segment in ((self, other), (other, self)):
            if len(literal.pieces) == 1:
                return segment.fits(literal.pieces[0]) or segment.fits(canonical_spelling(literal.pieces[0]))
        # Both have stars, which can absorb any difference but one at the start or the end.
        start, other_start = self.pieces[0], other.pieces[0]
        end, other_end = self.pieces[-1], other.pieces[-1]
        starts_agree = start.startswith(other_start) or other_start.startswith(start)
        return starts_agree and (end.endswith(other_end) or other_end.endswith(end))


_ANY_DEPTH = _Segment(())


def _expand_braces(text: str) -> list[str]:
    """Returns a pattern for each choice among `{a,b}`."""
    levels: list[tuple[list[str], list[str]]] = [([], [""])]  # (closed choices, the open one)
    for token in re.findall(r"<[^<>{}]*>|[^{},<]+|.", text, re.DOTALL):
        closed, current = levels[-1]
        if token == "{":
            levels.append(([], [""]))
        elif token == "," and len(levels) > 1:
            levels[-1] = (closed + current, [""])
        elif token == "}":
            if len(levels) == 1:
                raise UsageError("a } closes nothing")
            levels.pop()
            outer, heads = levels[-1]
            tails = [tail.strip() for tail in closed + current]
            if len(outer) + len(heads) * len(tails) > MAX_ALTERNATIVES:
                raise UsageError(f"its braces give more than {MAX_ALTERNATIVES} choices; use *")
            levels[-1] = (outer, [head + tail for head in heads for tail in tails])
        else:
            levels[-1] = (closed, [head + token for head in current])
    if len(levels) > 1:
        raise UsageError("a { is never closed")
    return levels[0][1]


def _parse_segments(text: str) -> tuple[_Segment, ...]:
    segments: list[_Segment] = []
    for part in text.split("."):
        found = re.fullmatch(r"([^<>]+)(?:<([^<>]+)>)?", part)
        if not found:
            raise UsageError(f"{part!r} is not a name, or a name with <tags> at its end")
        name, tags_text = found.groups()
        tags = frozenset(map(normalize_name, tags_text.split(",") if tags_text else ()))
        # `**<tags>` becomes `**` and then `*<tags>`.
        if name == "**" and segments[-1:] != [_ANY_DEPTH]:
            segments.append(_ANY_DEPTH)
        if name != "**" or tags:
            segments.append(_Segment(tuple(re.split(r"\*+", name)), tags))
    return tuple(segments)


class _ConditionalMove(NamedTuple):
    """A transition that depends on more than the name."""

    states: States
    tags: frozenset[str]  # that the entry must have
    unless_sibling: str | None  # the pattern's own spelling, which wins if an entry has it


class Pattern:
    """A parsed pattern. Get one from `parse`, which shares its remembered transitions."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise UsageError(f"the pattern {text[:40]!r}… is over {MAX_LENGTH} characters long")
        try:
            self._alternatives = [_parse_segments(choice) for choice in dict.fromkeys(_expand_braces(text.strip()))]
        except UsageError as error:
            raise UsageError(f"bad pattern {text!r}: {error}") from None
        self.text = text
        self.is_literal = not re.search(r"[*{<]", text)
        self.start = self._with_skips({(choice, 0) for choice in range(len(self._alternatives))})
        self._moves = functools.lru_cache(maxsize=16384)(self._find_moves)
        self.wanted = functools.lru_cache(maxsize=256)(self._find_wanted)

    @property
    def stem(self) -> tuple[str, ...]:
        """The plain segments that every match starts with."""
        head = re.split(r"[*{<]", self.text.strip())[0].split(".")
        return tuple(map(canonical_spelling, head if self.is_literal else head[:-1]))

    def _with_skips(self, states: set[tuple[int, int]]) -> States:
        """Adds the state after each `**` that comes next, since it may match no segment at all."""
        skips = {
            (choice, matched + 1)
            for choice, matched in states
            if self._alternatives[choice][matched : matched + 1] == (_ANY_DEPTH,)
        }
        return frozenset(states | skips)

    def _find_moves(self, states: States, name: str) -> tuple[States, tuple[_ConditionalMove, ...]]:
        """Returns the states that `name` leads to for sure, and the moves that need tags or an absent sibling."""
        sure = set()
        conditional = []
        for choice, matched in states:
            if matched == len(self._alternatives[choice]):
                continue
            segment = self._alternatives[choice][matched]
            following = (choice, matched + 1)
            if not segment.pieces:
                sure.add((choice, matched))
            elif segment.fits(name):
                if segment.tags:
                    conditional.append(_ConditionalMove(self._with_skips({following}), segment.tags, None))
                else:
                    sure.add(following)
            elif len(segment.pieces) == 1 and canonical_spelling(segment.pieces[0]) == name:
                conditional.append(_ConditionalMove(self._with_skips({following}), segment.tags, segment.pieces[0]))
        return self._with_skips(sure), tuple(conditional)

    def _find_wanted(self, states: States) -> tuple[str, ...] | None:
        """Returns the names that can follow `states`, or None if there is a wildcard among them."""
        ahead = [
            self._alternatives[choice][matched]
            for choice, matched in states
            if matched < len(self._alternatives[choice])
        ]
        if any(len(segment.pieces) != 1 for segment in ahead):
            return None
        return tuple(sorted({segment.pieces[0] for segment in ahead}))

    def advance(
        self, states: States, name: str, tags: Callable[[], Collection[str]], has_sibling: Callable[[str], object]
    ) -> States:
        """Returns the states after the path segment `name`. There are none if no match can follow."""
        reached, conditional = self._moves(states, name)
        for move in conditional:
            has_tags = not move.tags or move.tags.issubset(tags())
            if has_tags and not (move.unless_sibling and has_sibling(move.unless_sibling)):
                reached |= move.states
        return reached

    def accepts(self, states: States, leaf: bool) -> bool:
        """Returns whether `states` complete a match. A trailing `**` matches only leaves, and not their groups."""
        for choice, matched in states:
            segments = self._alternatives[choice]
            if matched == len(segments) and (leaf or segments[-1].pieces):
                return True
        return False

    def matches(self, path: str, tags: Callable[[str], Collection[str]] = lambda _: ()) -> bool:
        """Returns whether this matches the leaf at `path`. `tags` gives those of each prefix of it."""
        states = self.start
        end = -1
        for name in path.split("."):
            end += len(name) + 1
            states = self.advance(states, name, functools.partial(tags, path[:end]), _no_sibling)
        return self.accepts(states, leaf=True)

    def overlaps(self, other: "Pattern") -> bool:
        """Returns whether a match of one pattern could be a match of the other, or lie inside it."""
        return any(_may_overlap(a, b) for a in self._alternatives for b in other._alternatives)


def _no_sibling(_: str) -> bool:
    return False


def _may_overlap(a: tuple[_Segment, ...], b: tuple[_Segment, ...]) -> bool:
    for one, two in zip(a, b, strict=False):
        if not one.pieces or not two.pieces:
            return True
        if not one.may_equal(two):
            return False
    return True


_parsed = functools.lru_cache(maxsize=4096)(Pattern)


def parse(text: str) -> Pattern:
    if not isinstance(text, str):
        raise UsageError(f"a pattern is text, such as 'layers.*.weight', not {text!r}")
    return _parsed(text)


def overlap(one: str, two: str) -> bool:
    """Returns whether a match of one pattern could be a match of the other, or lie inside it."""
    return parse(one).overlaps(parse(two))


def as_patterns(value: str | Collection[str]) -> tuple[str, ...]:
    """Returns one pattern or several as a tuple, and raises if one is malformed."""
    texts = [value] if isinstance(value, str) or not isinstance(value, Collection) else value
    return tuple(parse(text).text for text in texts)
