"""Writes this folder's storage and jobs. It must run with the worker of commit af1eae4:

PYTHONPATH=CHECKOUT/client:CHECKOUT/worker python tests/data/version_1/write.py
"""

import hashlib
import json
from pathlib import Path

from skerry_worker.data.cache import VERSION
from skerry_worker.data.samples import Samples

from skerry.spec import JobSpec
from skerry_worker import tasks

HERE = Path(__file__).parent
STORAGE = HERE / "storage"


def upload(name, content):
    digest = hashlib.sha256(content).hexdigest()
    (STORAGE / "files").mkdir(parents=True, exist_ok=True)
    (STORAGE / "files" / digest).write_bytes(content)
    return f"upload://{digest}/{name}"


def prepared(**data):
    model = {"config": {"model_type": "llama"}}
    spec = {"model": model, "data": data | {"seq_len": 8}, "train": {"steps": 9, "seed": 3}}
    job = {"spec": JobSpec.parse(spec).model_dump(mode="json"), "storage": str(STORAGE)}
    dataset = tasks.prepare(job, print)
    samples = Samples(dataset, str(STORAGE))
    batches = {"train": samples.train(0, 2 * dataset["samples"]), "eval": samples.eval(0, 99)}
    return {"spec": job["spec"], "dataset": dataset} | {k: v.tolist() for k, v in batches.items()}


if __name__ == "__main__":
    assert VERSION == 1
    text = upload("a.txt", b"The tide  \ncomes in, and the gulls  \ngo out over the rocks.\n")
    sums = "".join(f"{n}+{n}=,{2 * n}\n" for n in range(7))
    sums = upload("b.csv", f"prompt,completion\n{sums}½+½=,1\n".encode("cp1252"))
    jobs = {
        "fraction": prepared(train=text, eval=0.3),
        "weights": prepared(train=[{"path": text, "weight": 2}, sums], eval=0.25),
        "files": prepared(train=text, eval=sums, shuffle=False),
    }
    for name, job in jobs.items():
        (HERE / f"{name}.json").write_text(json.dumps(job, separators=(",", ":")) + "\n")
