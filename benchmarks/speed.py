"""Skerry beside its peers: `make bench`.

python -m benchmarks.speed [CONTEST...] [--rounds 3] [--steps 4]

`four_ranks` also draws the README's chart.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import across_blocks, lora, one_block
from benchmarks.chart import draw
from benchmarks.workload import Workload
from skerry import Client
from tests.rigs.blocks import two_blocks
from tests.service.process import ServerProcess

CHART = Path(__file__).parents[1] / "docs" / "speed.svg"
IN_THE_RIG = [
    across_blocks.four_ranks,
    across_blocks.two_ranks,
    across_blocks.switches,
    across_blocks.rounding,
    lora.lora_across_blocks,
]
HERE = [
    one_block.data_parallel,
    one_block.tensor_parallel,
    one_block.one_worker,
    one_block.service_cost,
    lora.lora_one_worker,
]


def hold(contests, venue, service_options, workload, rounds):
    home = Path(tempfile.mkdtemp(dir=workload.folder))
    with ServerProcess(home, "--data-root", workload.folder, *service_options) as server:
        for contest in contests:
            print(contest.__doc__.splitlines()[0], flush=True)
            records = contest(*venue, Client(server.url, server.token), workload, rounds)
            if contest is across_blocks.four_ranks:
                draw(records, CHART)


def main():
    names = [contest.__name__ for contest in HERE + IN_THE_RIG]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    if unknown := set(options.contests) - set(names):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(names)}")
    here, in_the_rig = (
        [contest for contest in group if contest.__name__ in (options.contests or names)]
        for group in (HERE, IN_THE_RIG)
    )
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(Path(folder), options.steps).write()
        if here:
            hold(here, [], [], workload, options.rounds)
        if in_the_rig and os.geteuid():
            raise SystemExit("The contests across blocks need root, to build their network.")
        if in_the_rig:
            with two_blocks() as rig, rig.inside():
                hold(in_the_rig, [rig], ["--ray-address", rig.address], workload, options.rounds)


if __name__ == "__main__":
    main()
