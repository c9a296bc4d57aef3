"""The order of the queue, for the scheduler and for those who list it."""

from enum import IntEnum

Turn = tuple[bool, int, int, float, int]


class Standing(IntEnum):
    RECOVERING = 0
    """It goes before all others."""
    RESIZING = 1
    """It grows, or waits before it shrinks. That goes before its equals in priority, no more."""
    QUEUED = 2


def turn(standing: Standing, priority: int, used: float, number: int) -> Turn:
    """The lowest goes first. `used` is by the job's owner, and `number` the order of submission."""
    return standing != Standing.RECOVERING, -priority, standing, used, number
