"""Schemathesis hooks that get generated requests past the first refusal.

Left alone, nearly every id would be a 404, and nearly every spec would lack its model and data.
"""

import gc
import json
import os
import zlib

import schemathesis

REAL = json.loads(os.environ["SKERRY_FUZZ"])
gc.set_threshold(100_000)  # generating makes many objects and little garbage


@schemathesis.hook
def before_call(context, case, kwargs):
    path, given = case.operation.path, case.path_parameters or {}
    # By the case and not by chance, so that a replay sends the same request.
    lot = zlib.crc32(repr((given, case.query, case.body)).encode(errors="replace"))
    if "job_id" in given and (lot % 4 or str(given["job_id"]).startswith("job-")):
        given["job_id"] = _job(case, lot // 4)
        if "path" in given and lot % 3 == 0:
            given["path"] = "config.json"
    if "from" in (case.query or {}) and lot % 8:
        del case.query["from"]
    if path == "/v1/sweeps" and isinstance(case.body, dict):
        case.body = case.body | {"spec": _spec({"data": {}, "train": {}}, lot, queues=True)}
    if path in ("/v1/jobs", "/v1/plans", "/v1/previews") and isinstance(case.body, dict):
        case.body = _spec(case.body, lot, queues=path == "/v1/jobs")


def _job(case, lot):
    """Some jobs are never changed, so that there is always much to read and every stream ends."""
    if case.method.upper() == "DELETE":
        ids = REAL["spare"]
    elif case.method.upper() != "GET":
        ids = REAL["changing"]
    elif case.operation.path.endswith("/events"):
        ids = REAL["resting"]
    else:
        ids = REAL["resting"] * 3 + REAL["changing"]
    return ids[lot % len(ids)]


def _spec(body, lot, queues):
    spec = dict(body)
    if lot % 4:
        spec["model"] = REAL["model"]
        if isinstance(train := spec.get("train"), dict) and not train.get("steps"):
            spec["train"] = train | {"steps": None if train.get("epochs") else 1}
    if isinstance(data := spec.get("data"), dict) and (lot % 4 or queues):
        # A job fails on its data before it takes a device, so that no generated job trains.
        spec["data"] = data | {"train": REAL["broken" if queues else "corpus"], "eval": 0.5}
    return spec
