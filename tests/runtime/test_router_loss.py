"""The balancing loss of a mixture that is not split. `test_experts` has the others'."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.errors import InputError
from skerry_worker.runtime.objectives.router_loss import RouterLoss
from tests.runtime.test_model_files import altered, blueprint_of, probe
from tests.runtime.test_models import LAYERS, saved

MIXTURE = {
    **LAYERS,
    "model_type": "granitemoe",
    "intermediate_size": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.7,
}


@pytest.fixture(scope="module")
def sections(lab):
    """Packed answers: the samples have padding, and unequal numbers of targets."""
    rows = [{"prompt": f"{n} is" * (1 + n % 3), "completion": str(n**3)} for n in range(40)]
    data = {"train": lab.write_rows("cubes.jsonl", rows), "eval": 0.2, "seq_len": 32}
    return {"model": saved(lab.folder / "mixture", MIXTURE), "data": data}


@pytest.fixture(scope="module")
def run(lab, sections):
    return lab.train(**sections, train={"steps": 3, "device_microbatch_size": 8})


def test_the_first_step_is_what_the_definition_gives(lab, sections, run):
    model = AutoModelForCausalLM.from_pretrained(sections["model"]["name"])
    samples = torch.from_numpy(Samples(run.job.dataset, lab.storage).train(0, 8)).long()
    assert (samples[0] == 0).any(), "some must be padded"
    loss = balance = 0
    for ids, positions, labels in samples.unbind(1):
        document = (positions == 0).cumsum(0)
        masks = [(document == n) & (ids != 0) for n in document[ids != 0].unique()]
        outputs = [model(ids[mask][None], output_router_logits=True) for mask in masks]
        logits = torch.cat([output.logits[0] for output in outputs])
        loss += cross_entropy(logits, labels[ids != 0], reduction="sum")
        for layer in range(2):
            chances = torch.cat([output.router_logits[layer] for output in outputs]).softmax(1)
            chosen = chances.topk(2).indices.flatten().bincount(minlength=4) / len(chances)
            balance += 4 * chosen @ chances.mean(0) / 2 * (labels >= 0).sum()
    first = run.of("step")[0]
    ((loss + 0.7 * balance) / first["tokens"]).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert [first["loss"], first["metrics"]["router_loss"], first["grad_norm"]] == pytest.approx(
        [loss.item() / first["tokens"], balance.item() / first["tokens"], norm.item()], rel=1e-5
    )


def test_no_layout_changes_it(lab, sections, run):
    train = {"steps": 3, "device_microbatch_size": 2, "activation_checkpointing": True}
    other = lab.train(**sections, train=train, parallel={"data": 3})
    lab.assert_reference(run)
    lab.assert_reference(other)
    held_out = [each.of("eval")[-1]["metrics"]["router_loss"] for each in (run, other)]
    assert held_out[0] == pytest.approx(held_out[1], rel=1e-5)


@pytest.mark.parametrize(
    ("config", "coefficient"),
    [
        (MIXTURE | {"router_aux_loss_coef": 0.0}, None),
        ({"model_type": "qwen3_moe", **LAYERS, "mlp_only_layers": [0, 1]}, None),
        ({"model_type": "jetmoe", "num_hidden_layers": 1, "aux_loss_coef": 0.3}, 0.3),
        ({"model_type": "qwen3_5_moe", "num_hidden_layers": 1, "router_aux_loss_coef": 0.2}, 0.2),
    ],
)
def test_the_coefficient_is_found_wherever_a_config_keeps_it(config, coefficient):
    router = RouterLoss.of(blueprint_of({"config": config}).skeleton())
    assert (router and router.coefficient) == coefficient


def test_a_coefficient_that_cannot_act_is_refused(tmp_path):
    config = {"model_type": "aria_text", **LAYERS, "moe_num_experts": 2}
    with pytest.raises(InputError, match="router_aux_loss_coef: transformers has no balancing"):
        probe(altered(tmp_path, config, router_aux_loss_coef=0.1))
