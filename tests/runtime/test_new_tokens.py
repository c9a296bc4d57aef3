"""`model.add_tokens` grows the tokenizer and every table that the vocabulary sizes."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from skerry.spec.sections import ModelSpec
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer, tokenizer_fingerprint
from skerry_worker.errors import InputError
from skerry_worker.runtime.export.files import write_files
from skerry_worker.runtime.models.loading import load_whole
from skerry_worker.runtime.models.weights import first_weights
from tests.runtime.models import SIZES, tiny
from tests.runtime.small import TWO_PASSES
from tests.runtime.test_export import assert_same, read
from tests.runtime.test_model_files import blueprint_of
from tests.runtime.test_models import saved

pytestmark = pytest.mark.steps(4)
TOKENS = {"add_tokens": ["tide", "gull", "north"]}
GEMMA4 = {"model_type": "gemma4_text", **SIZES, "head_dim": 8, "hidden_size_per_layer_input": 4}


@pytest.mark.parametrize(
    ("config", "tables"),
    [
        (tiny("llama"), 1),
        (tiny("phi", vocab_size=258), 3),
        (tiny("qwen3", vocab_size=270), 2),
        (tiny("qwen3", vocab_size=256, bos_token_id=0, eos_token_id=0), 2),
        (GEMMA4 | {"vocab_size_per_layer_input": 259, "pad_token_id": 0}, 2),
    ],
    ids=["tied", "bias, a spare row", "spare rows", "too few rows", "a table for layers"],
)
def test_new_rows_are_the_mean_of_the_others_and_all_else_stays(tmp_path, config, tables):
    blueprint = blueprint_of(saved(tmp_path, config) | TOKENS)
    before = AutoModelForCausalLM.from_pretrained(tmp_path)
    first, expected = min(257, before.config.vocab_size), dict(before.named_parameters())
    assert len(blueprint.token_tables) == tables
    source = first_weights(blueprint, 0)
    for name in blueprint.token_tables:
        old = expected[name].detach()
        mean = old[:first].double().mean(0).float().expand(260 - first, *old.shape[1:])
        expected[name] = torch.cat([old[:first], mean, old[260:]])
        for run in slice(0, 9), slice(250, 258), slice(259, 260):
            assert_same(source.part(name, (run,)), expected[name][run])
    assert_same(dict(load_whole(blueprint, 0).named_parameters()), expected)


@pytest.mark.parametrize(
    ("config", "parallel"),
    [(tiny("phi"), {"tensor": 2, "pipeline": 2}), ({"model_type": "olmo", **SIZES}, {"data": 2})],
    ids=["split", "whole"],
)
def test_a_job_learns_new_tokens_and_exports_them(lab, tmp_path, config, parallel):
    run = lab.train(model=saved(tmp_path, config) | TOKENS, parallel=parallel, train=TWO_PASSES)
    lab.assert_reference(run)
    assert AutoTokenizer.from_pretrained(run.job.output).encode("a gull") == [97, 32, 258]
    assert read(run.job.output) == read(tmp_path) | {"vocab_size": 260}
    assert len(run.model().get_input_embeddings().weight[257:].unique(dim=0)) == 3


@pytest.mark.parametrize(("given", "rows"), [(None, 260), (257, 260), (300, 300)])
def test_a_new_model_has_room_for_them(given, rows):
    config = tiny("llama") | ({"vocab_size": given} if given else {})
    blueprint = blueprint_of({"config": config} | TOKENS)
    assert (blueprint.config.vocab_size, blueprint.new_tokens) == (rows, range(257, 260))


def test_a_token_that_exists_keeps_its_id_and_its_row():
    model = {"config": tiny("llama"), "add_tokens": ["<|endoftext|>", "a", "sea"]}
    blueprint = blueprint_of(model)
    assert blueprint.new_tokens == range(257, 258)
    assert "has '<|endoftext|>' and 1 more already" in blueprint.warnings[0]
    assert load_tokenizer(blueprint.spec, "").encode("asea<|endoftext|>") == [97, 257, 256]


@pytest.mark.parametrize(("token", "fault"), [("é", "as its name for"), ("café", "would decode")])
def test_a_token_that_would_not_come_back_is_refused(token, fault):
    with pytest.raises(InputError, match=f"model.add_tokens: .*{fault}"):
        load_tokenizer(ModelSpec(add_tokens=[token]), "")


def test_only_new_tokens_change_the_key_of_cached_tokens():
    lists = [], ["a1", "b1"], ["b1", "a1"]
    plain, *others = (tokenizer_fingerprint(ModelSpec(add_tokens=each), "") for each in lists)
    assert plain == ["bytes", ""] != others[0] != others[1]


def test_a_new_token_that_ends_answers_stops_generation_and_is_special(tmp_path):
    chats = {"chat_template": "chatml", "add_tokens": ["<|im_start|>", "<|im_end|>", "tide"]}
    write_files(blueprint_of({"config": tiny("llama")} | chats), tmp_path)
    assert read(tmp_path, "generation_config.json")["eos_token_id"] == [256, 258]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode("tide<|im_end|>") == [259, 258]
    assert tokenizer.decode([259, 258], skip_special_tokens=True) == "tide"
