"""The spec that `skerry verify` runs. tests/runtime has its verdicts."""

from skerry import JobSpec
from skerry.cli.verify import _shortened
from tests.client.specs import tiny


def test_what_needs_held_out_data_goes_with_it():
    given = tiny("/corpus.txt", checkpoint={"keep_best": True, "every": 5})
    given["data"]["eval"], given["train"]["eval_every"] = 0.1, 2
    short = _shortened(JobSpec.parse(given), 3, dropout=[], exchange={})
    assert (short.train.steps, short.data.eval, short.train.eval_every) == (3, None, None)
    assert (short.checkpoint.keep_best, short.checkpoint.every) == (False, 5)
