"""Wrote this folder, with the first release's code (af1eae4) in OLD. Never run it again.

    PYTHONPATH=OLD/client:OLD/service:OLD/worker:. python tests/service/release-1/write.py

ada and bo have the same file, which ada sent first. bo's job has preempted ada's, which is then
paused. cy has a paused job that is longer and more urgent than a new one may be. `expected.json`
has their tokens and ids, and the losses of ada's spec in an unbroken run.
"""

import json
import shutil
import sqlite3
import tempfile
from pathlib import Path

from skerry import Client
from tests.service.jobs import MODEL, TEXT
from tests.service.process import ServerProcess, eventually

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    home, corpus = Path(folder, "home"), Path(folder, "corpus.txt")
    corpus.write_bytes(TEXT)

    def spec(steps, **resources):
        return {
            "model": {"config": MODEL | {"hidden_size": 8, "intermediate_size": 8}},
            "data": {"train": str(corpus), "seq_len": 16},
            "train": {"steps": steps},
            "optimizer": {"lr": 0.01, "schedule": "constant"},
            "checkpoint": {"every": None, "keep": 1},
            "resources": resources,
        }

    with ServerProcess(home, "--slots", "1") as server:
        admin = Client(server.url, server.token)
        tokens = {
            name: admin.create_token(name, admin=name == "ops").token
            for name in ("ada", "bo", "cy", "ops")
        }
        ada, bo, cy = (Client(server.url, tokens[name]) for name in ("ada", "bo", "cy"))
        paused = ada.submit(spec(10**6))
        endless = cy.submit(spec(10**9, priority=5, workers=2)).pause()
        urgent = bo.submit(spec(10**6, priority=5, workers=2)).pause()
        eventually(lambda: paused.refresh().step)
        urgent.resume({"resources": {"workers": 1}, "train": {"steps": 2}})
        eventually(lambda: "preempted by" in (paused.refresh().reason or ""))
        paused.pause()
        urgent.wait()
        unbroken = ada.submit(spec(paused.step + 5)).wait()
        losses = [step.loss for step in unbroken.metrics()[-5:]]
        unbroken.delete()

    with sqlite3.connect(home / "skerry.db") as database:
        database.execute("VACUUM INTO ?", [str(HERE / "skerry.db")])
    left_out = shutil.ignore_patterns("logs", "model", "incoming", urgent.id)
    shutil.copytree(home / "storage", HERE / "storage", ignore=left_out)
    jobs = {"paused": paused.id, "urgent": urgent.id, "endless": endless.id}
    expected = {"tokens": tokens, "jobs": jobs, "step": paused.step, "losses": losses}
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
