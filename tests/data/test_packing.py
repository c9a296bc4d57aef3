import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry_worker.corpus.files.data_file import Notes
from skerry_worker.corpus.samples.packing import Packer
from skerry_worker.corpus.tokens.words import (
    EXAMPLE,
    NO_TARGET,
    STARTS,
    TEXT,
    WORD,
    Block,
    Run,
    unpack,
)
from skerry_worker.errors import InputError

END, NONE = 256, -100


def test_documents_run_on_and_none_sees_or_predicts_another(load, write):
    dataset, samples = load(write("a.jsonl", [{"text": "ab"}, {"text": "cde"}]), seq_len=5)
    ids, positions, labels = samples.train(0, 2).tolist()
    assert ids == [[97, 98, END, 99, 100], [101, END, 0, 0, 0]]
    assert positions == [[0, 1, 2, 0, 1], [0, 1, 0, 1, 2]]
    assert labels == [[98, END, NONE, 100, NONE], [END, NONE, NONE, NONE, NONE]]
    assert (dataset.documents, dataset.tokens, dataset.samples) == (2, 7, 2)


def test_a_row_of_seq_len_ids_is_a_sample_as_it_stands(load, write):
    rows = [{"input_ids": [1]}, {"input_ids": [5, END, 70000, 7]}, {"input_ids": [2, END]}]
    dataset, samples = load(write("a.jsonl", rows), seq_len=4, vocab_size=70001)
    batch = samples.train(0, dataset.samples)
    assert batch.dtype == np.int32
    assert batch[0].tolist() == [[1, END, 2, END], [5, END, 70000, 7]]
    assert batch[1:, 1].tolist() == [[0, 1, 2, 3], [END, 70000, 7, NONE]]


def test_text_of_seq_len_tokens_is_still_a_document(load, write):
    _, samples = load(write("a.jsonl", [{"text": "abcd"}]), seq_len=4)
    ids, _, labels = samples.train(0, 2).tolist()
    assert ids == [[97, 98, 99, 100], [END, 0, 0, 0]]
    assert labels[1] == [NONE] * 4


def test_an_example_is_never_split_and_one_too_long_is_cut_and_counted(load, marked, write):
    pairs = [("a", "bcd"), ("e", "fgh"), ("i", "j"), ("k", "l" * 9), ("m" * 9, "n"), ("o", "")]
    source = write("a.jsonl", [{"prompt": prompt, "completion": text} for prompt, text in pairs])
    assert marked(source, seq_len=8) == ["a[bcd$]", "e[fgh$]", "i[j$]", "k[lllllll]"]
    dataset, _ = load(source)
    counts = {name: dataset[name] for name in ("documents", "tokens", "targets", "cut", "empty")}
    assert counts == {"documents": 4, "tokens": 21, "targets": 17, "cut": 2, "empty": 1}
    places = sorted(warning.split(": ")[1].rpartition(", ")[2] for warning in dataset.warnings)
    assert (dataset.samples, places) == (3, ["line 4", "line 5", "line 6"])


def test_data_in_which_no_answer_fits_is_refused_with_the_way_out(load, write):
    with pytest.raises(InputError, match=r"nothing to learn from .* Raise data\.seq_len"):
        load(write("a.jsonl", [{"prompt": "a" * 20, "completion": "b"}]))


def packed(runs, seq_len, in_order=True):
    """`runs` are each a kind, ids, whether they start a document, and whether they are a row."""
    blocks = []
    for kind, ids, starts, is_row in runs:
        words = np.array(ids, WORD)
        words[:starts] |= STARTS | NO_TARGET
        blocks.append(Block([Run(kind, len(ids), len(ids) * is_row, 0, 1)], words))
    counts = Packer(seq_len, in_order, [], Notes()).pack(blocks, file := io.BytesIO())
    return counts, unpack(np.frombuffer(file.getvalue(), WORD).reshape(counts.samples, seq_len))


def test_examples_that_will_be_shuffled_are_each_there_once_and_leave_little_padding():
    lengths = np.random.default_rng(0).integers(8, 90, 2000).tolist()
    runs = [(EXAMPLE, [number] * length, 1, False) for number, length in enumerate(lengths, 1)]
    counts, (ids, positions, _) = packed(runs, 128, in_order=False)
    assert np.bincount(ids.ravel())[1:].tolist() == lengths
    assert np.count_nonzero(ids[positions == 0]) == counts.documents == len(lengths)
    assert counts.tokens / ids.size > 0.95


def token_by_token(documents, seq_len):
    samples, filling = [], []
    for number, ids in enumerate(documents):
        if len(ids) == seq_len:
            samples.append([(number, token) for token in ids])
            continue
        for token in ids:
            if len(filling) in (0, seq_len):
                samples.append(filling := [])
            filling.append((number, token))
    for sample in samples:
        sample += [(None, 0)] * (seq_len - len(sample))
        owners, ids = map(list, zip(*sample, strict=True))
        positions = [at - owners.index(owner) for at, owner in enumerate(owners)]
        labels = [
            ids[at + 1] if owner is not None and owners[at + 1 : at + 2] == [owner] else NONE
            for at, owner in enumerate(owners)
        ]
        yield [ids, positions, labels]


@settings(derandomize=True, deadline=None)
@given(
    documents=st.lists(st.lists(st.integers(0, 2**30 - 1), min_size=1, max_size=14), min_size=1),
    seq_len=st.integers(2, 6),
    step=st.integers(1, 9),
)
def test_packing_agrees_with_placing_each_token_by_hand(documents, seq_len, step):
    runs = []
    for ids in documents:
        if len(ids) == seq_len:
            runs.append((TEXT, ids, 1, True))
        else:
            runs += [(TEXT, ids[at : at + step], at == 0, False) for at in range(0, len(ids), step)]
    counts, batch = packed(runs, seq_len)
    assert batch.transpose(1, 0, 2).tolist() == list(token_by_token(documents, seq_len))
    assert counts[:2] == (len(documents), sum(map(len, documents)))
