"""Finds a job that spends its time waiting for the link between blocks."""

from collections.abc import Iterator

from skerry.plan import Plan
from skerry.spec import JobSpec

SHARE, AT_LEAST_S, STEPS_IN_A_ROW = 1 / 3, 0.1, 20


class SlowLink:
    def __init__(self, spec: JobSpec, plan: Plan) -> None:
        self._distopt, degrees = spec.distopt, plan.parallel
        self._crossing = {group.kind for group in plan.groups if group.crosses_blocks}
        at_once = plan.device_microbatch_size * degrees.sequence * degrees.data
        microbatches = max(1, spec.train.global_batch_size / at_once)
        self._bubble = 1 - microbatches / (microbatches + degrees.pipeline - 1)
        self._streak, self._told = 0, False

    def observe(
        self, step_s: float, waiting_s: list[float], cross_block_s: list[float]
    ) -> Iterator[str]:
        """Takes each rank's waiting in a step, and the part that was for other blocks. Warns once.

        A slow rank makes the others wait too, but not itself.
        """
        lost_s = min(min(waiting_s) - self._bubble * step_s, max(cross_block_s))
        self._streak = self._streak + 1 if lost_s > max(SHARE * step_s, AT_LEAST_S) else 0
        if self._streak == STEPS_IN_A_ROW and not self._told:
            self._told = True
            yield (
                f"The link between blocks bounds this job: every rank waits for it for at least "
                f"{lost_s:.2g} s of a {step_s:.2g} s step. What would help: "
                f"{'; '.join(self._remedies())}. `skerry plan` estimates each."
            )

    def _remedies(self) -> Iterator[str]:
        if "twin" in self._crossing:
            yield "a larger train.global_batch_size"
            if (self._distopt.cross_block_dtype or self._distopt.grad_sync_dtype) == "fp32":
                yield "distopt.cross_block_dtype: bf16"
        yield "another layout, as by parallel: auto"
        yield "as few workers as one block holds"
