from skerry.spec.sections import DataSpec
from skerry_worker.corpus.files.find import find_files, listed


def files_of(train, storage=""):
    """The files that a `data.train` stands for."""
    data = DataSpec(train=train)
    found = (find_files(source, data, storage, "data.train") for source in listed(data.train))
    return [file for files in found for file in files]
