"""One rank's experts against transformers' own, in one process."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.comm.meter import Meter
from skerry_worker.runtime.models.mixture import experts_like
from skerry_worker.runtime.mp import grouped
from skerry_worker.runtime.mp.experts import Routes
from skerry_worker.runtime.rehearsal.device import MetaGpu

TOKENS, HIDDEN, WIDTH, COUNT, TOP_K, PADDING = 21, 16, 12, 5, 2, 4
SIZES = {"hidden_size": HIDDEN, "num_local_experts": COUNT, "experts_implementation": "eager"}
STOCK = {
    "qwen3_moe": (Qwen3MoeExperts, {"moe_intermediate_size": WIDTH}),
    "gpt_oss": (GptOssExperts, {"intermediate_size": WIDTH, "swiglu_limit": 0.8}),
}
MATRICES = "gate_up_proj", "down_proj"


def stock_experts(family):
    torch.manual_seed(0)
    kind, sizes = STOCK[family]
    stock = kind(AutoConfig.for_model(family, **SIZES, **sizes))
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    return stock


def trained(value):
    """With an fp32 gradient to add to, as the optimizer gives it."""
    parameter = nn.Parameter(value.detach().clone())
    parameter.grad_dtype = torch.float32
    parameter.grad = torch.zeros_like(value, dtype=torch.float32)
    return parameter


def ours(stock, held=slice(0, COUNT), dtype=torch.float32, device="cpu", take=trained):
    alone = Group("expert", [0], 0, ["a"], Meter())
    experts = experts_like(stock, lambda whole: take(whole[held].to(device, dtype)), [held], alone)
    experts.routes = Routes(torch.arange(TOKENS, device=device) >= PADDING, TOKENS - PADDING)
    return experts


def inputs(dtype=torch.float32, device="cpu"):
    """Nobody chooses the last expert."""
    draw = {"generator": torch.Generator().manual_seed(1)}
    x, weights = torch.randn(TOKENS, HIDDEN, **draw), torch.rand(TOKENS, TOP_K, **draw)
    chosen = torch.rand(TOKENS, COUNT - 1, **draw).topk(TOP_K).indices.to(device)
    return x.to(device, dtype).requires_grad_(), chosen, weights.to(device).requires_grad_()


def results(layer, dtype=torch.float32):
    x, chosen, weights = inputs(dtype)
    output = layer(x, chosen, weights)
    output.backward(torch.linspace(-1, 1, output.numel()).view_as(output).to(dtype))
    return [output.detach().float(), x.grad.float(), weights.grad]


def judged(stock, held=slice(0, COUNT), replaced=None):
    def layer(x, chosen, weights):
        counts = (chosen >= held.start) & (chosen < held.stop)
        counts[:PADDING] = False
        return functional_call(stock, replaced or {}, (x, chosen, weights * counts))

    return results(layer)


def assert_near(found, expected, dtype):
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() <= (1e-5 if dtype == torch.float32 else 0.1) * theirs.norm()


def way_of(dtype):
    """In bf16, the GPU's. The CPU's grouped product refuses the same strides."""
    is_wide = dtype == torch.float32
    return nullcontext() if is_wide else mock.patch.object(grouped, "is_gpu", lambda _: True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("held", [slice(0, COUNT), slice(1, 3), slice(COUNT - 1, COUNT)])
@pytest.mark.parametrize("family", STOCK)
def test_a_ranks_term_and_gradients_are_those_of_transformers(family, held, dtype):
    stock = stock_experts(family)
    experts = ours(stock, held, dtype)
    with way_of(dtype):
        assert_near(results(experts, dtype), judged(stock, held), dtype)
    for name, whole in stock.named_parameters():
        assert_near([experts.get_parameter(name).grad], [whole.grad[held]], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", STOCK)
def test_an_adapter_trains_as_if_it_were_added_to_the_weights(family, dtype):
    stock, merged, factors = stock_experts(family), {}, []
    experts = ours(stock, dtype=dtype, take=lambda value: nn.Parameter(value.detach(), False))
    for name in MATRICES:
        whole = stock.get_parameter(name)
        _, outs, ins = (whole.mT if stock.is_transposed else whole).shape
        a, b = trained(torch.randn(COUNT, 3, ins) / 4), trained(torch.randn(COUNT, outs, 3) / 4)
        merged[name] = whole + 0.5 * ((b @ a).mT if stock.is_transposed else b @ a)
        experts.adapt(name, *(mine := [trained(x.to(dtype)) for x in (a, b)]), 0.5)
        factors += zip(mine, (a, b), strict=True)
    with way_of(dtype):
        assert_near(results(experts, dtype), judged(stock, replaced=merged), dtype)
    assert_near(*([pair[side].grad for pair in factors] for side in (0, 1)), dtype)


def test_frozen_experts_keep_no_input_and_pass_the_gradient_on():
    stock, kept = stock_experts("gpt_oss"), []
    experts = ours(stock, take=lambda value: nn.Parameter(value.detach(), False))
    assert_near(results(experts), judged(stock), torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), id):
        experts(*inputs())
    assert sum(kept) == TOKENS * TOP_K + (TOKENS - PADDING) * TOP_K * 2 * WIDTH


def test_a_recomputation_leaves_out_the_second_product():
    stock = stock_experts("qwen3_moe")
    experts, expected = ours(stock), judged(copy.deepcopy(stock))
    down = experts.stacks["down_proj"]
    with mock.patch.object(down, "forward", wraps=down.forward) as product:
        found = results(lambda *given: checkpoint(experts, *given, use_reentrant=False))
    assert_near(found, expected, torch.float32)
    assert product.call_count == COUNT - 1


def test_a_gpu_takes_six_products_and_the_host_never_waits():
    experts = ours(stock_experts("qwen3_moe"), dtype=torch.bfloat16, device="meta")
    given = inputs(torch.bfloat16, "meta")
    with MetaGpu() as gpu:
        experts(*given).sum().backward()
    assert (gpu.calls["aten::_grouped_mm"], gpu.calls["aten::mm"], gpu.reads) == (6, 0, 0)
