"""Runs examples or clients in groups of one size, so that their number never picks a kernel."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Result = TypeVar("Result")
Members = TypeVar("Members", list[int], range)


def in_full_groups(
    members: list[int], size: int, attempt: Callable[[list[int], int], Result]
) -> Iterator[tuple[list[int], Result | Exception]]:
    """Calls `attempt(group, count)` on groups of exactly `size`, whose first `count` are real, and yields those.

    A group is filled up with copies of its first member, so it fails only if a real member does. It is then halved and
    filled up again, until each member has either a result or an error of its own.
    """
    groups = (members[first : first + size] for first in range(0, len(members), size))
    return halving(groups, lambda group: attempt(group + group[:1] * (size - len(group)), len(group)))


def halving(
    groups: Iterable[Members], attempt: Callable[[Members], Result]
) -> Iterator[tuple[Members, Result | Exception]]:
    """Calls `attempt` on each group, and on the halves of one that fails, until a member that fails is alone."""
    waiting = list(groups)[::-1]
    while waiting:
        group = waiting.pop()
        try:
            result = attempt(group)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # or the failed pass would take memory from the next ones
            if len(group) == 1:
                yield group, error
            else:
                waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
        else:
            yield group, result
