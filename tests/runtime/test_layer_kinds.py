"""Layers that only some families have, each beside transformers' own."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch import nn
from transformers import AutoConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from benchmarks.check_gpu import attention
from skerry_worker.runtime.models.attention_kernels import StockKernels
from skerry_worker.runtime.models.delta_net import convolve, delta_rule
from skerry_worker.runtime.models.fused import as_rms_norm, is_plainly_gated
from tests.runtime.models import tiny

SAMPLES = [[1, 150, 2, 39, 64, 44], [300]]


@pytest.mark.parametrize("case", [case for case in attention.CASES if case[4:]], ids=str)
def test_sinks_on_cpus_give_plain_attention(case):
    attention.compare(StockKernels, "cpu", *case)


def assert_as_if_alone(packed, alone, by_token, weights=()):
    """In values and gradients. `by_token` are [samples, heads, tokens, size]."""
    inputs = [x.requires_grad_() for x in (*by_token, *weights)]
    positions = torch.tensor([[at for length in row for at in range(length)] for row in SAMPLES])

    def sample(number):
        bounds = pairwise(accumulate(SAMPLES[number], initial=0))
        documents = ([x[number, None, :, a:b] for x in by_token] for a, b in bounds)
        return torch.cat([alone(*document, *weights) for document in documents], dim=2)

    found, expected = packed(*inputs, positions), torch.cat([sample(0), sample(1)])
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(x, inputs, grad)] for x in (found, expected)),
        rtol=1e-4,
        atol=2e-5,
    )


def test_the_delta_rule_remembers_across_chunks_and_forgets_with_each_document():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 300, size) for heads, size in [(2, 24), (2, 24), (4, 6)])
    log_decay = -torch.rand(2, 4, 300, 1) * torch.tensor([0.001, 0.02, 0.3, 3]).view(4, 1, 1)

    def token_by_token(*inputs):
        q, k, v, log_decay, rate = (x.transpose(1, 2) for x in inputs)
        q, k = (x.repeat_interleave(2, dim=2) for x in (q, k))
        output, _ = qwen.torch_recurrent_gated_delta_rule(
            q, k, v, g=log_decay[..., 0], beta=rate[..., 0], use_qk_l2norm_in_kernel=True
        )
        return output.transpose(1, 2)

    assert_as_if_alone(delta_rule, token_by_token, [q, k, v, log_decay, torch.rand(2, 4, 300, 1)])


def test_the_convolution_reads_no_earlier_document():
    def stock(x, taps):
        output = qwen.causal_conv1d_fn(x.mT.flatten(1, 2), taps[0].flatten(0, 1))
        return output.unflatten(1, (3, 5)).mT

    torch.manual_seed(0)
    assert_as_if_alone(convolve, stock, [torch.randn(2, 3, 300, 5)], [torch.randn(1, 3, 5, 4)])


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        (Gemma3RMSNorm(8, 0.1), (0.1, True)),
        (Gemma4RMSNorm(8, 0.1), (0.1, False)),
        (qwen.Qwen3_5RMSNorm(8, 0.1), (0.1, True)),
        (Gemma4RMSNorm(8, with_scale=False), None),
        (qwen.Qwen3_5RMSNormGated(8), None),
        (nn.LayerNorm(8, bias=False), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_norm_is_known_by_what_it_computes(norm, expected):
    assert as_rms_norm(norm) == expected


def test_an_mlp_with_a_bound_is_not_taken_for_a_plain_one():
    class Bounded(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    config = AutoConfig.for_model(**tiny("llama"))
    assert is_plainly_gated(LlamaMLP(config))
    assert not is_plainly_gated(Bounded(config))
