from skerry_worker.corpus.files.find import entries_of, find_sources


def files_of(train, storage=""):
    """The files that a `data.train` stands for."""
    entries = entries_of({"train": train, "columns": None, "normalize": True}, "train")
    return find_sources(entries, storage, "data.train")
