"""The pattern language, as an automaton over path segments: no pattern takes exponential time."""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from trainer.core.errors import UsageError
from trainer.core.names import respelt, squashed

MAX_LENGTH = 1000
MAX_ALTERNATIVES = 256

States = frozenset[tuple[int, int]]  # (alternative, segments matched)


@dataclass(frozen=True)
class _Segment:
    pieces: tuple[str, ...]  # the literal text between stars; empty for `**`
    tags: frozenset[str] = frozenset()

    def fits(self, name: str) -> bool:
        if len(self.pieces) == 1:
            return name == self.pieces[0]
        first, *middle, last = self.pieces
        at, end = len(first), len(name) - len(last)
        if at > end or not name.startswith(first) or not name.endswith(last):
            return False
        for piece in middle:
            at = name.find(piece, at, end)
            if at < 0:
                return False
            at += len(piece)
        return True

    def may_equal(self, other: "_Segment") -> bool:
        for one, two in ((self, other), (other, self)):
            if len(one.pieces) == 1:
                return two.fits(one.pieces[0]) or two.fits(respelt(one.pieces[0]))
        (a, *_, y), (b, *_, z) = self.pieces, other.pieces
        return (a.startswith(b) or b.startswith(a)) and (y.endswith(z) or z.endswith(y))


_ANY_DEPTH = _Segment(())


def _expand(text: str) -> list[str]:
    """Writes out each choice among `{a,b}`."""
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


def _segments(text: str) -> tuple[_Segment, ...]:
    segments: list[_Segment] = []
    for part in text.split("."):
        found = re.fullmatch(r"([^<>]+)(?:<([^<>]+)>)?", part)
        if not found:
            raise UsageError(f"{part!r} is not a name, or a name with <tags> at its end")
        name, tags = found[1], frozenset(map(squashed, found[2].split(",") if found[2] else ()))
        if name == "**" and segments[-1:] != [_ANY_DEPTH]:
            segments.append(_ANY_DEPTH)
        if name != "**" or tags:
            segments.append(_Segment(tuple(re.split(r"\*+", name)), tags))
    return tuple(segments)


class Pattern:
    """A parsed pattern. Get one from `parse`, which shares its remembered transitions."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise UsageError(f"the pattern {text[:40]!r}… is over {MAX_LENGTH} characters long")
        try:
            self._choices = [_segments(choice) for choice in dict.fromkeys(_expand(text.strip()))]
        except UsageError as error:
            raise UsageError(f"bad pattern {text!r}: {error}") from None
        self.text = text
        self.is_literal = not re.search(r"[*{<]", text)
        self.start = self._closed({(i, 0) for i in range(len(self._choices))})
        self._moves = functools.lru_cache(maxsize=16384)(self._find_moves)
        self.wanted = functools.lru_cache(maxsize=256)(self._find_wanted)

    @property
    def stem(self) -> tuple[str, ...]:
        """The plain segments that every match starts with."""
        head = re.split(r"[*{<]", self.text.strip())[0].split(".")
        return tuple(map(respelt, head if self.is_literal else head[:-1]))

    def _closed(self, states: set[tuple[int, int]]) -> States:
        skips = {(i, at + 1) for i, at in states if self._choices[i][at : at + 1] == (_ANY_DEPTH,)}
        return frozenset(states | skips)

    def _find_moves(
        self, states: States, name: str
    ) -> tuple[States, tuple[tuple[States, frozenset[str], str | None], ...]]:
        """The states that `name` leads to for sure, and those that need tags or an absent name."""
        sure = set()
        unsure: list[tuple[States, frozenset[str], str | None]] = []
        for i, at in states:
            if at == len(self._choices[i]):
                continue
            segment = self._choices[i][at]
            if not segment.pieces:
                sure.add((i, at))
            elif segment.fits(name):
                if segment.tags:
                    unsure.append((self._closed({(i, at + 1)}), segment.tags, None))
                else:
                    sure.add((i, at + 1))
            elif len(segment.pieces) == 1 and respelt(segment.pieces[0]) == name:
                unsure.append((self._closed({(i, at + 1)}), segment.tags, segment.pieces[0]))
        return self._closed(sure), tuple(unsure)

    def _find_wanted(self, states: States) -> tuple[str, ...] | None:
        """The names that can follow `states`, if there is no wildcard among them."""
        ahead = [self._choices[i][at] for i, at in states if at < len(self._choices[i])]
        if any(len(segment.pieces) != 1 for segment in ahead):
            return None
        return tuple(sorted({segment.pieces[0] for segment in ahead}))

    def advance(
        self, states: States, name: str, tags: Callable[[], Collection[str]], has_sibling: Callable[[str], object]
    ) -> States:
        reached, unsure = self._moves(states, name)
        for more, needed, unless in unsure:
            if (not needed or needed.issubset(tags())) and not (unless and has_sibling(unless)):
                reached |= more
        return reached

    def accepts(self, states: States, leaf: bool) -> bool:
        """A trailing `**` matches only leaves, so `scores.**` gives values and not their groups."""
        return any(at == len(self._choices[i]) and (leaf or bool(self._choices[i][-1].pieces)) for i, at in states)

    def matches(self, path: str, tags: Callable[[str], Collection[str]] = lambda _: ()) -> bool:
        """Whether this matches the leaf at `path`. `tags` gives those of each prefix of it."""
        states, end = self.start, -1
        for name in path.split("."):
            end += len(name) + 1
            states = self.advance(states, name, functools.partial(tags, path[:end]), _no_sibling)
        return self.accepts(states, leaf=True)

    def overlaps(self, other: "Pattern") -> bool:
        """Whether a match of one could be a match of the other, or lie inside it."""
        return any(_may_meet(a, b) for a in self._choices for b in other._choices)


def _no_sibling(_: str) -> bool:
    return False


def _may_meet(a: tuple[_Segment, ...], b: tuple[_Segment, ...]) -> bool:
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
    return parse(one).overlaps(parse(two))


def as_patterns(value: str | Collection[str]) -> tuple[str, ...]:
    """One pattern or several, checked."""
    texts = [value] if isinstance(value, str) or not isinstance(value, Collection) else value
    return tuple(parse(text).text for text in texts)
