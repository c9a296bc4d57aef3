"""Each replacement for a stock computation gives that one's values and gradients."""

import copy

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from skerry_worker.models.causal_runs import CausalRuns
from skerry_worker.models.fused import fuse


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


def test_the_fused_norm_and_mlp_equal_the_stock_ones():
    torch.manual_seed(0)
    config = LlamaConfig(hidden_size=16, intermediate_size=24, num_attention_heads=2)
    stock = torch.nn.Sequential(LlamaRMSNorm(16), LlamaMLP(config))
    stock[0].weight.data.normal_()
    fused, x = fuse(copy.deepcopy(stock)), (torch.randn(2, 5, 16) + 1).requires_grad_()
    assert not {type(module) for module in fused} & {LlamaRMSNorm, LlamaMLP}
    torch.testing.assert_close(
        *(with_gradients(m(x), [x, *m.parameters()]) for m in (fused, stock))
    )
