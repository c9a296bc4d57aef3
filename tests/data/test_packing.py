import io

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry_worker.data.encoding import Run
from skerry_worker.data.packing import NO_TARGET, STARTS, WORD, pack, unpack

END, NONE = 256, -100


def test_documents_run_on_and_none_sees_or_predicts_another(load, write):
    dataset, samples = load(write("a.jsonl", [{"text": "ab"}, {"text": "cde"}]), seq_len=5)
    ids, positions, labels = samples.train(0, 2).tolist()
    assert ids == [[97, 98, END, 99, 100], [101, END, 0, 0, 0]]
    assert positions == [[0, 1, 2, 0, 1], [0, 1, 0, 1, 2]]
    assert labels == [[98, END, NONE, 100, NONE], [END, NONE, NONE, NONE, NONE]]
    assert (dataset["documents"], dataset["tokens"], dataset["samples"]) == (2, 7, 2)


def test_a_row_of_seq_len_ids_is_a_sample_as_it_stands(load, write):
    rows = [{"input_ids": [1]}, {"input_ids": [5, END, 70000, 7]}, {"input_ids": [2, END]}]
    dataset, samples = load(write("a.jsonl", rows), seq_len=4, vocab_size=70001)
    batch = samples.train(0, dataset["samples"])
    assert batch.dtype == np.int32
    assert batch[0].tolist() == [[1, END, 2, END], [5, END, 70000, 7]]
    assert batch[1:, 1].tolist() == [[0, 1, 2, 3], [END, 70000, 7, NONE]]


def test_text_of_seq_len_tokens_is_still_a_document(load, write):
    _, samples = load(write("a.jsonl", [{"text": "abcd"}]), seq_len=4)
    ids, _, labels = samples.train(0, 2).tolist()
    assert ids == [[97, 98, 99, 100], [END, 0, 0, 0]]
    assert labels[1] == [NONE] * 4


def test_the_format_can_leave_a_prompt_out_of_the_loss():
    words = np.array([[1 | STARTS | NO_TARGET, 2 | NO_TARGET, 3, 4]], WORD)
    assert unpack(words)[:, 0].tolist() == [[1, 2, 3, 4], [0, 1, 2, 3], [NONE, 3, 4, NONE]]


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
            runs.append(Run(ids, starts=True, whole=True))
        else:
            runs += [Run(ids[at : at + step], starts=at == 0) for at in range(0, len(ids), step)]
    counts = pack(runs, seq_len, file := io.BytesIO())
    batch = unpack(np.frombuffer(file.getvalue(), WORD).reshape(counts.samples, seq_len))
    assert batch.transpose(1, 0, 2).tolist() == list(token_by_token(documents, seq_len))
    assert counts[:2] == (len(documents), sum(map(len, documents)))
