"""Each replacement for a stock computation gives that one's values and gradients."""

import copy

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.models.causal_runs import CausalRuns
from skerry_worker.runtime.models.fused import fuse
from skerry_worker.runtime.mp.linear import Matrix, RowParallelLinear

WIDE = 24


def with_gradients(output, inputs):
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("second_document", [None, 70])
def test_attention_in_runs_equals_attention_at_once(dtype, tolerance, second_document):
    torch.manual_seed(0)
    length, mask = 150, None
    q, k, v = inputs = [
        torch.randn(2, length, heads, 8, dtype=dtype).transpose(1, 2).requires_grad_()
        for heads in (6, 2, 2)
    ]
    if second_document:
        mask = torch.full((2, 1, length, length), -torch.inf, dtype=dtype).triu(1)
        mask[1, :, second_document:, :second_document] = -torch.inf
    stock = scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(
        with_gradients(CausalRuns.apply(q, k, v, mask, 0.3), inputs),
        with_gradients(stock, inputs),
        rtol=tolerance,
        atol=tolerance,
    )


@pytest.fixture
def mlps():
    """A stock norm and MLP, and their replacement."""
    torch.manual_seed(0)
    config = LlamaConfig(hidden_size=16, intermediate_size=WIDE, num_attention_heads=2)
    stock = torch.nn.Sequential(LlamaRMSNorm(16), LlamaMLP(config))
    stock[0].weight.data.normal_()
    split = copy.deepcopy(stock)
    weight, alone = split[1].down_proj.weight, Group("tensor", [0], 0, ["a"], meter=None)
    weight.grad = torch.zeros_like(weight)
    split[1].down_proj = RowParallelLinear(Matrix(weight), None, alone)
    return stock, fuse(split)


def test_the_fused_norm_and_mlp_equal_the_stock_ones(mlps):
    assert not {type(module) for module in mlps[1]} & {LlamaRMSNorm, LlamaMLP}
    given, results = torch.randn(2, 5, 16) + 1, []
    for module in mlps:
        output = module(x := given.clone().requires_grad_())
        output.backward(torch.linspace(-1, 1, output.numel()).view(output.shape))
        results.append([output, x.grad, *(parameter.grad for parameter in module.parameters())])
    torch.testing.assert_close(*results)


def test_the_fused_mlp_keeps_half_of_the_wide_tensors(mlps):
    def kept(module):
        saved = []
        with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
            module(torch.randn(2, 5, 16))
        return len({tensor.data_ptr() for tensor in saved if tensor.numel() == 2 * 5 * WIDE})

    assert list(map(kept, mlps)) == [4, 2]
