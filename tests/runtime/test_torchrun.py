import json
import subprocess
import sys

from tests.runtime.lab import Run


def test_the_runtime_starts_under_torchrun_with_a_plan_as_plain_data(lab, tmp_path):
    job = lab.job(parallel={"data": 2})
    given = {key: getattr(job, key) for key in ("storage", "checkpoints", "output")}
    given |= {"spec": job.spec.model_dump(mode="json"), "plan": job.plan.model_dump(mode="json")}
    (tmp_path / "job.json").write_text(json.dumps(given))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = subprocess.check_output([*torchrun, "-m", "skerry_worker", tmp_path / "job.json"])
    lab.assert_reference(Run(job, [json.loads(line) for line in printed.splitlines()]))
