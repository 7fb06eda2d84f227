"""Lines up the calls of two runs, though two releases lower the same Python to other calls."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from safecast.record.format import Call, Value

_MOST_LOOKAHEAD, _ANCHOR = 4096, 3
"""Runs are in step again where so many calls in a row are alike, or one has the same bits."""

Block = tuple[list[Call], list[Call]]
"""Calls of each run that have no partner."""


def key_of(call: Call) -> tuple[Any, ...]:
    outputs = call.outputs if call.program.is_compiled else call.outputs[:1]
    return call.line.text, call.program.name, *(x.type for x in outputs)


def aligned(a: Iterator[Call], b: Iterator[Call]) -> Iterator[tuple[Call, Call] | Block]:
    """It ends with a block where the runs do not meet again."""
    queues = deque[Call](), deque[Call]()

    def fill(count: int) -> None:
        for queue, calls in zip(queues, (a, b), strict=True):
            queue.extend(itertools.islice(calls, max(count - len(queue), 0)))

    while fill(1) or any(queues):  # type: ignore[func-returns-value]
        if all(queues) and key_of(queues[0][0]) == key_of(queues[1][0]):
            yield queues[0].popleft(), queues[1].popleft()
            continue
        skips = None
        for count in (16, 256, _MOST_LOOKAHEAD):
            fill(count)
            ahead = [list(itertools.islice(queue, count)) for queue in queues]
            if skips := _meeting(ahead[0], ahead[1], count):
                break
        first, second = (
            [queue.popleft() for _ in range(n)]
            for queue, n in zip(queues, skips or map(len, queues), strict=True)
        )
        yield first, second
        if not skips:
            return


def _meeting(a: list[Call], b: list[Call], count: int) -> tuple[int, int] | None:
    """The fewest calls to skip. Near the runs' ends, one call that is alike will do."""
    keys = [list(map(key_of, calls)) for calls in (a, b)]
    anchor = _ANCHOR if count < _MOST_LOOKAHEAD else 1
    places: dict[Any, int] = {}
    for n in reversed(range(len(b))):
        places[(*keys[1][n : n + anchor],)] = places[keys[1][n], _bits(b[n])] = n
    found = [
        (m, places[mark])
        for m in range(len(a))
        for mark in ((*keys[0][m : m + anchor],), (keys[0][m], _bits(a[m])))
        if mark in places
    ]
    return min(found, key=sum, default=None)


def _bits(call: Call) -> str:
    return " ".join(x.digest for x in call.outputs)


def paired(a: Sequence[Value], b: Sequence[Value]) -> list[tuple[int, int]]:
    """The positions of the values that stand for each other. A release may order its inputs in
    another way, or pass a constant as one."""
    if [x.type for x in a] == [x.type for x in b]:
        return [(n, n) for n in range(len(a))]
    pairs: dict[int, int] = {}
    for has_same_bits in (True, False):
        free, taken = defaultdict[Any, deque[int]](deque), set(pairs.values())
        for n, x in enumerate(b):
            if n not in taken:
                free[x.type, has_same_bits and x.digest].append(n)
        for m, x in enumerate(a):
            if m not in pairs and (places := free[x.type, has_same_bits and x.digest]):
                pairs[m] = places.popleft()
    return sorted(pairs.items())
