"""Each private name of torch and transformers still does what Skerry takes it to do."""

import ast
import math
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from skerry_worker import runtime
from skerry_worker.runtime.private import torch_calls, transformers_calls
from tests.runtime.models import SIZES

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding")


def skeleton(model_type, **settings):
    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, **SIZES, vocab_size=8, **settings)
        return AutoModelForCausalLM.from_config(config)


def test_no_other_module_uses_a_private_name():
    def names(node):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            yield from {node.attr} - {"_replace", "_asdict", "_fields"}  # a named tuple's
        if isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))

    assert not [
        (file.name, name)
        for file in Path(runtime.__file__).parent.rglob("*.py")
        if file.parent.name != "private"
        for node in ast.walk(ast.parse(file.read_text()))
        for name in names(node)
        if name.startswith("_") and not name.startswith("__")
    ]


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (
            "packed_flash_attention",
            "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask "
            "scale window_size_left window_size_right",
        ),
        (
            "packed_efficient_attention",
            "query key value bias cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p "
            "custom_mask_type compute_log_sumexp scale",
        ),
        ("flash_attention", "query key value dropout_p is_causal"),
        ("efficient_attention", "query key value attn_bias compute_log_sumexp dropout_p is_causal"),
        ("fused_rms_norm", "input normalized_shape weight eps"),
        ("fused_rms_norm_backward", "grad_out input normalized_shape rstd weight output_mask"),
    ],
)
def test_a_gpus_operator_takes_the_arguments_that_it_is_given(operator, arguments):
    declared, given = getattr(torch_calls, operator).default._schema.arguments, arguments.split()
    assert [argument.name for argument in declared[: len(given)]] == given
    assert all(argument.has_default_value() for argument in declared[len(given) :])


def test_the_cpus_attention_and_its_backward_pass_are_the_public_ones():
    grad, *inputs = torch.randn(4, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    output, normalizers = torch_calls.cpu_attention(*inputs, scale=0.3)
    grads = torch_calls.cpu_attention_backward(
        grad, *inputs, output, normalizers, 0.0, False, scale=0.3
    )
    stock = scaled_dot_product_attention(*(x.requires_grad_() for x in inputs), scale=0.3)
    torch.testing.assert_close([output, *grads], [stock, *torch.autograd.grad(stock, inputs, grad)])


def test_a_dispatch_mode_sees_the_hosts_reads():
    class Listening(torch_calls.DispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs)

    seen, one = [], torch.ones(())
    with Listening():
        one.double().item()
    assert seen == [torch_calls.COPY, torch_calls.ITEM]


def test_meta_kernels_stand_in_only_for_a_while():
    x = torch.empty(1, 2, 5, 8, device="meta")
    with torch_calls.meta_kernels(lambda *_, **__: x[0], lambda *_: (x[0], x), lambda *_: None):
        assert scaled_dot_product_attention(x, x, x).ndim == 3
        assert torch_calls.fused_rms_norm(x, [8], None, 1e-6)[0].ndim == 3
    assert scaled_dot_product_attention(x, x, x).shape == rms_norm(x, [8]).shape == x.shape


def test_a_profiler_takes_the_setting_for_all_threads():
    assert isinstance(torch_calls.profiling_all_threads(), torch.profiler._ExperimentalConfig)


def test_a_groups_backend_is_asked_for_its_error():
    errors = torch._C._distributed_c10d.ErrorType
    group = Mock(spec=torch.distributed.ProcessGroup)
    group._get_backend.return_value.get_error.side_effect = [errors.SUCCESS, errors.TIMEOUT]
    assert [torch_calls.has_nccl_error(group, "cuda") for _ in "12"] == [False, True]


def test_a_shallow_copy_shares_its_children_until_one_is_replaced():
    module = torch.nn.Sequential(first := torch.nn.ReLU(), second := torch.nn.ReLU())
    view = torch_calls.shallow_copy(module)
    view[0] = torch.nn.Identity()
    assert module[0] is first and view[1] is second
    norm = torch_calls.shallow_copy(own := torch.nn.BatchNorm1d(2))
    norm.weight = norm.running_mean = None
    assert own.weight is not None and own.running_mean is not None and norm.bias is own.bias


def test_types_are_spelled_as_in_safetensors_files(tmp_path):
    save_file({"x": torch.ones(1).bfloat16()}, tmp_path / "file")
    with safe_open(tmp_path / "file", "pt") as file:
        spelling = file.get_slice("x").get_dtype()
    assert transformers_calls.SAFETENSORS_TYPES[torch.bfloat16] == spelling


def test_stored_experts_are_fused_on_the_way_in_and_split_on_the_way_out():
    model = skeleton("mixtral", num_local_experts=11)
    state, rules = model.state_dict(), transformers_calls.conversion_rules(model)
    key = "model.layers.0.block_sparse_moe.experts.{}.w2.weight".format
    name, pattern = transformers_calls.loaded_as(key(0), rules, "model", state)
    assert name == "model.layers.0.mlp.experts.down_proj" and pattern
    stored = transformers_calls.as_stored(model, {name: state[name]}, None)
    assert sorted(stored, key=transformers_calls.natural_order) == list(map(key, range(11)))
    assert list(transformers_calls.as_stored(model, {name: state[name]}, [])) == [name]


def test_a_model_tells_of_its_layers_attention_routers_and_exact_tensors():
    llama, mixture = skeleton("llama"), skeleton("glm4_moe", n_routed_experts=2)
    assert transformers_calls.layer_classes(llama) == ["LlamaDecoderLayer"]
    assert transformers_calls.has_fused_attention(llama)
    assert not transformers_calls.has_fused_attention(skeleton("bloom"))
    assert transformers_calls.records_routers(skeleton("mixtral"))
    assert not transformers_calls.records_routers(llama)
    assert "e_score_correction_bias" in transformers_calls.kept_in_fp32(mixture, torch.bfloat16)


def test_a_module_is_drawn_at_the_configs_scale():
    torch.manual_seed(0)
    layer = transformers_calls.initialize(skeleton("llama"), "lm_head", torch.nn.Linear(400, 50))
    assert layer.weight.std().item() == pytest.approx(SIZES["initializer_range"], rel=0.05)


def test_the_balancing_loss_grows_from_1_to_the_number_of_experts():
    even = 50 * torch.eye(4)
    losses = [transformers_calls.balancing_loss(x, 1).item() for x in (even, even[[0] * 4])]
    assert losses == pytest.approx([1, 4])


def test_a_config_reads_the_infinity_that_it_wrote():
    written = {"rms_norm_eps": {"__float__": "Infinity"}}
    assert transformers_calls.config_from_json(LlamaConfig, written).rms_norm_eps == math.inf
