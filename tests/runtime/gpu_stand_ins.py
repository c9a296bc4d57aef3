"""Lets the GPU's code run on CPUs, with plain versions of the operators that only GPUs have.

Each refuses what the real kernel refuses. Autograd's formulas for them are torch's own.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from unittest import mock

import torch
from torch.nn.attention import flex_attention

from skerry_worker import tasks
from skerry_worker.runtime import devices
from tests.runtime.pool import tidy


@tidy
def train_as_on_gpus(request, emit):
    with as_on_gpus():
        return tasks.run(request, emit)


@contextmanager
def as_on_gpus():
    users = [m for name, m in sys.modules.items() if name.startswith("skerry_worker.")]
    with ExitStack() as stack:
        for module in (m for m in users if getattr(m, "is_gpu", None) is devices.is_gpu):
            if module is not devices:
                stack.enter_context(mock.patch.object(module, "is_gpu", lambda _: True))
        stack.enter_context(mock.patch.object(flex_attention, "_validate_device", lambda *_: None))
        stack.enter_context(mock.patch("torch.compile", partial(torch.compile, backend="eager")))
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name, function in OPERATORS.items():
            library.impl(name, function, "CPU")
        yield


def _documents(q, k, v, bounds, longest, scale, before, dropout=0.0, seed=0):
    """[tokens, heads, head size]. A query sees itself and so many keys `before` it.

    For each document: its tokens, scores, dropout's factors and values.
    """
    assert bounds.dtype == torch.int32 and bounds[0] == 0 and bounds[-1] == len(q)
    assert longest >= bounds.diff().max() and all(x.stride(-1) == 1 for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    draw = torch.Generator().manual_seed(seed)
    for start, stop in pairwise(bounds.tolist()):
        a, b, c = (x[start:stop].transpose(0, 1).float() for x in (q, k, v))
        seen = torch.ones(stop - start, stop - start).tril().triu(-before if before >= 0 else -stop)
        scores = a @ b.mT * scale + seen.log()
        kept = torch.rand(scores.shape, generator=draw) >= dropout
        yield slice(start, stop), scores, kept / (1 - dropout), c


def _attend(q, *others, **options):
    parts = _documents(q, *others, **options)
    outputs = [(scores.softmax(-1) * kept @ c).transpose(0, 1) for _, scores, kept, c in parts]
    return torch.cat(outputs).to(q.dtype)


def _gradients(attend, grad, *inputs):
    """On a thread, since autograd is switched off inside an operator."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: torch.func.vjp(attend, *inputs)[1](grad)).result()


def _flash_options(q, is_causal, scale, window_size_left, window_size_right):
    assert q.dtype == torch.bfloat16 and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    assert is_causal or window_size_right == 0, "it would see later keys"
    return {"scale": scale, "before": window_size_left}


def _flash(q, k, v, bounds, bounds_k, longest, longest_k, dropout, is_causal, debug, **options):
    assert bounds.equal(bounds_k) and longest == longest_k and not debug
    seed, options = torch.randint(2**31, (2,)), _flash_options(q, is_causal, **options)
    output = _attend(q, k, v, bounds, longest, dropout=dropout, seed=int(seed[0]), **options)
    parts = _documents(q, k, v, bounds, longest, **options)
    normalizers = torch.cat([scores.logsumexp(-1) for _, scores, *_ in parts], dim=1)
    return output, normalizers, seed, torch.empty(0), torch.empty(0)


def _flash_backward(
    grad,
    q,
    k,
    v,
    output,
    normalizers,
    bounds,
    _,
    longest,
    __,
    dropout,
    causal,
    seed,
    ___,
    **options,
):
    """Like the real one, it trusts the `output` and the `normalizers` that it is given."""
    assert normalizers.is_contiguous() and normalizers.dtype == torch.float32
    options = _flash_options(q, causal, **options) | {"dropout": dropout, "seed": int(seed[0])}
    expected = (grad.float() * output.float()).sum(-1).T

    def same_gradient(*inputs):
        total = 0
        for run, scores, kept, c in _documents(*inputs, bounds, longest, **options):
            weights = (scores - normalizers[:, run, None]).exp()
            gains = grad[run].transpose(0, 1).float() @ c.mT * kept
            total += (weights * (gains - expected[:, run, None])).sum()
        return total

    return _gradients(same_gradient, torch.ones(()), q, k, v)


def _efficient(q, k, v, bias, bounds, bounds_k, longest, longest_k, dropout, mask, sums, scale):
    assert len(q) == 1 and q.shape == k.shape and q.shape[3] % 4 == 0 and bias is None
    assert bounds.equal(bounds_k) and longest == longest_k and mask == 1 and sums and not dropout
    output = _attend(q[0], k[0], v[0], bounds, longest, scale, -1)[None].clone()
    return output, torch.empty(0), torch.empty(0), torch.empty(0), longest, longest


def _efficient_backward(grad, q, k, v, _, __, bounds, ___, longest, *____, scale):
    attend = partial(_attend, bounds=bounds, longest=longest, scale=scale, before=-1)
    return *(x[None] for x in _gradients(attend, grad[0], q[0], k[0], v[0])), None


def _mm(left, right, dtype):
    assert left.dtype == right.dtype == torch.bfloat16
    return left.to(dtype) @ right.to(dtype)


def _addmm(total, left, right, dtype, out):
    assert out is total and total.dtype == dtype, "anything else would cost a pass over memory"
    return total.add_(_mm(left, right, dtype))


def _normalize(x, weight, scale):
    return (x.float() * scale * weight.float()).to(x.dtype)


def _rms_norm(x, shape, weight, eps):
    assert x.dtype == weight.dtype
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return _normalize(x, weight, scale), scale


def _rms_norm_backward(grad, x, shape, scale, weight, wanted):
    assert grad.dtype == x.dtype == weight.dtype and scale.dtype == torch.float32
    unit, weighted = x.float() * scale, grad.float() * weight.float()
    of_x = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scale
    return of_x.to(x.dtype), (grad.float() * unit).flatten(0, -2).sum(0).to(x.dtype)


OPERATORS = {
    "_flash_attention_forward": _flash,
    "_flash_attention_backward": _flash_backward,
    "_efficient_attention_forward": _efficient,
    "_efficient_attention_backward": _efficient_backward,
    "mm.dtype": _mm,
    "addmm.dtype_out": _addmm,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
