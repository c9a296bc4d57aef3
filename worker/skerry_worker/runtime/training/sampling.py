"""Continues `train.sample_prompts` greedily, with the forward pass that training uses.

That pass has no cache of keys and values, but works in every layout. So each new token costs one
pass over the unfinished prompts. All replicas make the same passes, which keeps those in step that
share weights or experts.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from skerry.events import SampleEvent
from skerry.messages.tasks import Train
from skerry.rules.ranges import ceil_div
from skerry_worker.corpus.samples.prompts import Prompt, continuation, encode_prompts
from skerry_worker.corpus.samples.reader import Samples
from skerry_worker.corpus.tokens.tokenizer import load_tokenizer, stop_ids
from skerry_worker.corpus.tokens.words import IGNORED_LABEL
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.export.files import ends_of_answers
from skerry_worker.runtime.microbatch import Microbatch
from skerry_worker.runtime.objectives.objective import Loss, Outputs
from skerry_worker.runtime.training.trainer import Trainer

WIDTH_STEP = 32
"""Rows grow by so many tokens at a time, so that kernels see few shapes."""

Choice = tuple[int, float, int]
"""A prompt's number, and the highest of a rank's logits for it, with its token."""


class Sampler:
    """Every rank makes the same calls. Only rank 0 has the tokenizer, and gets the events."""

    def __init__(self, task: Train, trainer: Trainer) -> None:
        self._trainer, self._seq_len = trainer, task.spec.data.seq_len
        self._most = task.spec.train.sample_tokens
        self._tokenizer: Any = None
        self._prompts, self._stops = trainer.mesh.world.from_first(lambda: self._read(task))

    def sample(self, step: int) -> list[SampleEvent]:
        trainer = self._trainer
        # New shapes would compile each layer again, and use up the recompilations.
        eager = torch.compiler.set_stance if trainer.spec.train.compile else nullcontext
        with trainer.evaluating(), eager("force_eager"):
            new = self._continue(trainer.together(step))
        return [
            SampleEvent(step=step, prompt=shown, text=continuation(self._tokenizer, ids, tokens))
            for (shown, ids), tokens in zip(self._prompts, new, strict=True)
            if self._tokenizer is not None
        ]

    def _read(self, task: Train) -> tuple[list[Prompt], set[int]]:
        tokenizer = self._tokenizer = load_tokenizer(task.spec.model, task.storage)
        vocab_size = self._trainer.blueprint.config.get_text_config().vocab_size
        samples = Samples(task.dataset, task.storage)
        prompts = encode_prompts(task.spec, tokenizer, vocab_size, samples)
        return prompts, {*stop_ids(tokenizer), *ends_of_answers(tokenizer)}

    def _continue(self, together: ControlGroup) -> list[list[int]]:
        new: list[list[int]] = [[] for _ in self._prompts]
        unfinished = {number: list(prompt.ids) for number, prompt in enumerate(self._prompts)}
        while unfinished:
            for number, token in self._next_tokens(unfinished, together).items():
                ids = unfinished.pop(number)
                if token not in self._stops:
                    new[number].append(token)
                    if len(new[number]) < self._most and len(ids) + 1 < self._seq_len:
                        unfinished[number] = [*ids, token]
        return new

    def _next_tokens(self, rows: dict[int, list[int]], together: ControlGroup) -> dict[int, int]:
        trainer, greedy = self._trainer, _Greedy()
        mesh, longest = trainer.mesh, max(map(len, rows.values()))
        width = min(self._seq_len, ceil_div(longest, WIDTH_STEP) * WIDTH_STEP)
        samples = torch.stack([_sample(ids, number, width) for number, ids in rows.items()], dim=1)
        microbatches = [
            Microbatch.of(some, mesh.device, 0, mesh.sequence.index, mesh.sequence.size)
            for some in samples.split(trainer.batches.size * self._seq_len // width, dim=1)
        ]
        replace(trainer.pipeline, objective=greedy).run(microbatches, training=False)
        mesh.check()
        return together.decide(greedy.choices, _likeliest)


class _Greedy:
    """In the objective's place. A label is a prompt's number, and marks its last token."""

    metrics: list[str] = []

    def __init__(self) -> None:
        self.choices: list[Choice] = []

    def __call__(self, outputs: Outputs, batch: Microbatch) -> Loss:
        labels = outputs.by_row(batch.labels, IGNORED_LABEL)
        marked = [(each != IGNORED_LABEL).nonzero().flatten() for each in labels]
        numbers = torch.cat([each[at] for each, at in zip(labels, marked, strict=True)]).tolist()
        rows = [hidden[at] for hidden, at in zip(outputs.hidden, marked, strict=True)]
        # One row more, since a rank with none must still join in gathering the output layer.
        logits, first = torch.cat([*rows, outputs.hidden[0][:1]]), 0
        if head := outputs.head:
            (logits, _), first = head(logits, False), head.first
        values, tokens = logits[:-1].max(1)
        self.choices += zip(numbers, values.tolist(), (tokens + first).tolist(), strict=True)
        return Loss(values.new_zeros(()), 0, values.new_zeros(1))


def _sample(ids: list[int], number: int, width: int) -> Tensor:
    """Ids, positions and labels, with padding as a document of its own."""
    sample = torch.zeros(3, width, dtype=torch.int32)
    sample[0, : len(ids)] = torch.tensor(ids)
    sample[1] = torch.cat([torch.arange(len(ids)), torch.arange(width - len(ids))])
    sample[2] = IGNORED_LABEL
    sample[2, len(ids) - 1] = number
    return sample


def _likeliest(everyones: Iterable[list[Choice]]) -> dict[int, int]:
    """Of equal logits the first token's, as `argmax` has it."""
    choices = (choice for some in everyones for choice in some)
    ranked = sorted(choices, key=lambda choice: (choice[0], choice[1], -choice[2]))
    return {number: token for number, _, token in ranked}
