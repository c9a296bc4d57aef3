"""How often a job starts again. Its supervisor counts restarts in place, the service all."""

from typing import NamedTuple, Self


class Restarts(NamedTuple):
    most: int
    used: int = 0
    """In a row, with no new step between them."""
    furthest_step: int = 0

    def after_step(self, step: int) -> Self:
        return self._replace(used=0, furthest_step=step) if step > self.furthest_step else self

    def after_restart(self) -> Self:
        return self._replace(used=self.used + 1)

    def refusal(self, cause: str) -> str | None:
        """Why the job fails, if it may not restart."""
        if self.used < self.most:
            return None
        return f"{cause.rstrip('.')}. No restart is left: recovery.max_restarts is {self.most}."
