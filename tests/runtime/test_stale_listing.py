"""A save on a simulated NFS, whose listings lack what other hosts have just written."""

from pathlib import Path

from skerry import storage
from skerry_worker.runtime.checkpoint.folder import Folder
from tests.runtime.pool import patch, tidy
from tests.runtime.test_checkpoints import DATA_2, pausing


@tidy
def pausing_on_nfs(request, emit):
    names = storage.names
    patch(storage, "names", lambda uri: [name for name in names(uri) if "rank-00001" not in name])
    return pausing(request, emit, after=1)


def test_a_commit_has_every_ranks_part_although_the_listing_lacks_one(lab):
    [folder] = Folder.all_in(lab.train(pausing_on_nfs, **DATA_2).job.checkpoints)
    written = {path.name for path in Path(folder.uri()).glob("*.safetensors")}
    assert folder.is_committed() and len(written) == 2
    assert {stored.file for stored in folder.read_index().stored()} == written
