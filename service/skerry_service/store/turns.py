"""The order of the queue, for the scheduler and for those who list it."""

from enum import IntEnum

Turn = tuple[bool, int, int, float, int]


class Precedence(IntEnum):
    RECOVERING = 0
    """It goes before all others."""
    RESIZING = 1
    """It grows, or waits before it shrinks. That goes before its equals in priority, no more."""
    QUEUED = 2


def turn(precedence: Precedence, priority: int, used: float, number: int) -> Turn:
    """The lowest goes first. `used` is by the owner, and `number` the order of submission."""
    return precedence != Precedence.RECOVERING, -priority, precedence, used, number
