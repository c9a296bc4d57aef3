"""Each attention kernel beside plain attention in fp64, a document at a time."""

from itertools import accumulate, pairwise

import torch

from benchmarks.check_gpu.bench import each
from skerry_worker.runtime.microbatch import Documents
from skerry_worker.runtime.models.attention_kernels import GpuKernels, StockKernels

SAMPLES = [[1, 200, 3, 128, 68], [400]]
CASES = [  # type, head size, window, cap, sinks
    (torch.bfloat16, 64, None, None),
    (torch.bfloat16, 20, 50, None),
    (torch.float32, 64, None, None),
    (torch.bfloat16, 256, None, 2.0),
    (torch.bfloat16, 256, 150, 2.0),
    (torch.float32, 64, 150, None),
    (torch.bfloat16, 64, None, None, True),
    (torch.bfloat16, 64, 128, None, True),
    (torch.float32, 64, 128, None, True),
]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def packed_attention(bench):
    bench.apart(_compare_all, GpuKernels if bench.gpus else StockKernels, bench.device)
    return "Values and gradients agree, with windows, caps, sinks and dropout."


def _compare_all(kernels, device):
    each({str(case): case for case in CASES}, lambda case: compare(kernels, device, *case))


def compare(kernels, device, dtype, size, window, cap, has_sinks=False):
    size = size if device == "cuda" else min(size, 24)
    positions = torch.tensor([[at for length in row for at in range(length)] for row in SAMPLES])
    attend = kernels(Documents.of(positions, torch.device(device))).attend
    torch.manual_seed(0)
    *inputs, grad = (
        torch.randn(*positions.shape, heads, size).transpose(1, 2).to(device, dtype)
        for heads in (4, 2, 2, 4)
    )
    inputs += [torch.randn(1, 4).to(device, dtype)] * has_sinks
    options = {"window": window, "cap": cap, "scale": size**-0.5}
    ours = _with_gradients(attend, inputs, grad, dropout=0.0, **options)
    exact = _with_gradients(plain, [x.double() for x in inputs], grad.double(), **options)
    names = "output", "query", "key", "value", "sink"
    for name, mine, theirs in zip(names, ours, exact, strict=False):
        gap = ((mine - theirs).norm() / theirs.norm()).item()
        assert gap < TOLERANCES[dtype], f"the {name} is {gap:.0e} off"

    # The output is linear in the values, so this holds only if both passes drop the same.
    output, _, _, of_values, *_ = _with_gradients(attend, inputs, grad, dropout=0.5, **options)
    terms = (output.double() * grad).sum(), (inputs[2].double() * of_values).sum()
    gap = (abs(terms[0] - terms[1]) / output.double().norm()).item()
    assert gap < TOLERANCES[dtype], "dropout differs between the passes"
    assert not torch.allclose(output, ours[0], atol=0.1), "nothing is dropped"


def plain(q, k, v, window, cap, scale, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    samples = []
    for number, lengths in enumerate(SAMPLES):
        documents = []
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            a, b, c = (x[number, :, start:stop] for x in (q, k, v))
            scores = a @ b.mT * scale
            scores = torch.tanh(scores / cap) * cap if cap else scores
            seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - (window or stop))
            scores = scores.masked_fill(~seen, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, stop - start, 1)], 2)
            documents.append(scores.softmax(-1)[..., : stop - start] @ c)
        samples.append(torch.cat(documents, dim=1))
    return torch.stack(samples)


def _with_gradients(attend, inputs, grad, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = attend(*inputs[:3], sinks=inputs[3] if inputs[3:] else None, **options)
    return output.detach(), *torch.autograd.grad(output, inputs, grad)
