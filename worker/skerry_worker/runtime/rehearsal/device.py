"""The meta device as a GPU that counts its memory, in a mesh with no other rank there."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from skerry.plan import Plan
from skerry.spec.sections import NetworkSpec
from skerry_worker.runtime.bootstrap.backend import Backend, Communicator
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.comm.lanes import Lane, Task, Ticket
from skerry_worker.runtime.comm.meter import Meter
from skerry_worker.runtime.private import torch_calls

aten: Any = torch.ops.aten

BLOCK_BYTES = 512
"""Torch's allocator rounds up to this."""


class MetaGpu(torch_calls.DispatchMode):
    def __init__(self, resident: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.held_bytes = self.peak_bytes = 0
        self.calls: Counter[str] = Counter()
        """Operators that ran on the device, by name."""
        self.reads = 0
        """Each would make the host wait for a GPU. It gets zeros."""
        self._storages: dict[int, int] = {}
        """The bytes of each, by its id."""
        for tensor in resident:
            self._hold(tensor.untyped_storage())

    def __enter__(self) -> Self:
        """Gathered weights come and go by resizing their storage, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def counted(storage: torch.UntypedStorage, size: int) -> Any:
            resize(storage, size)
            if storage.device.type == "meta":
                self._hold(storage)
                self._count(storage)
            return storage

        self._resizing = mock.patch.object(torch.UntypedStorage, "resize_", counted)
        self._resizing.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._resizing.stop()
        super().__exit__(*error)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Tensor) and args[0].is_meta:
            if operator is torch_calls.ITEM:
                self.reads += 1
                return torch.zeros((), dtype=args[0].dtype).item()
            if operator is torch_calls.COPY and kwargs.get("device") == torch.device("cpu"):
                self.reads += 1
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        result = _run(operator, args, kwargs)
        outputs = result if isinstance(result, tuple | list) else [result]
        if on_device := [x for x in outputs if isinstance(x, Tensor) and x.is_meta]:
            self.calls[operator.name()] += 1
            for tensor in on_device:
                self._hold(tensor.untyped_storage())
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._storages:
            self._count(storage)
            weakref.finalize(storage, self._release, id(storage))

    def _count(self, storage: torch.UntypedStorage) -> None:
        size = -(-storage.nbytes() // BLOCK_BYTES) * BLOCK_BYTES
        self.held_bytes += size - self._storages.get(id(storage), 0)
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        self._storages[id(storage)] = size

    def _release(self, storage: int) -> None:
        self.held_bytes -= self._storages.pop(storage)


_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
_layouts: dict[object, list[_Layout]] = {}
"""By call, those of the new tensors that it returns. Empty for one that works in place."""


def _run(operator: Any, args: Any, kwargs: Any) -> Any:
    """Torch works out most shapes in slow Python, and every layer asks for the same again."""
    if operator is aten.addmm.dtype_out:  # before 2.13, torch would take its type for `beta`
        return kwargs["out"]
    if operator.is_view or (args and isinstance(args[0], Tensor) and not args[0].is_meta):
        return operator(*args, **kwargs)
    given = *args, *kwargs.items()
    call = operator, _described(given)
    if (known := _layouts.get(call)) is not None:
        made = [
            torch.empty_strided(*layout, dtype=dtype, device="meta") for *layout, dtype in known
        ]
        return tuple(made) if len(made) > 1 else made[0] if made else args[0]
    result = operator(*args, **kwargs)
    inputs, outputs = list(_tensors(given)), result if isinstance(result, tuple) else [result]
    reads_values = any(x.ndim and not x.is_meta for x in inputs)  # which may decide a shape
    is_on_device = all(isinstance(x, Tensor) and x.is_meta for x in outputs)
    if is_on_device and not reads_values and call[1] == _described(given):
        if args and result is args[0]:
            _layouts[call] = []
        elif len(_storages(outputs) - _storages(inputs)) == len(outputs):
            _layouts[call] = [(x.shape, x.stride(), x.dtype) for x in outputs]
    return result


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {id(tensor.untyped_storage()) for tensor in tensors}


def gpu_kernels() -> AbstractContextManager[None]:
    """Where the meta device would compose an operator of others that keep more than a GPU's."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        if attn_mask is None and q.dtype == torch.bfloat16:
            return torch_calls.flash_attention(q, k, v, dropout_p, is_causal)[0]
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        if attn_mask is not None:
            attn_mask = attn_mask.to(q.dtype).expand(*q.shape[:3], -1)
        return torch_calls.efficient_attention(q, k, v, attn_mask, True, dropout_p, is_causal)[0]

    def normalize(x: Tensor, shape: list[int], *_: Any) -> tuple[Tensor, Tensor]:
        rows = x.shape[: -len(shape)]
        return torch.empty_like(x), x.new_empty(*rows, *[1] * len(shape), dtype=torch.float32)

    def gradients(_: Tensor, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> Any:
        """Torch's own for the meta device mistakes its arguments."""
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), None

    return torch_calls.meta_kernels(attention, normalize, gradients)


class _Done:
    """A process group, a lane, and their work."""

    def submit(self, task: Task, after: Ticket | None = None) -> Ticket:
        if ending := task():
            ending()
        return self

    def drain(self) -> None:
        """Its tasks have run."""

    def wait(self) -> None:
        """It is done."""

    def __getattr__(self, collective: str) -> Any:
        return lambda *_, **__: self


class MetaBackend(Backend):
    def __init__(self) -> None:
        self.device = torch.device("meta")
        self.meter = Meter()
        self.group_class = Group

    def lane(self, name: str) -> Lane:
        return _Done()

    def open(self, planned: Communicator) -> Any:
        return _Done()


class LoneMesh(Mesh):
    def __init__(self, plan: Plan, network: NetworkSpec, rank: int, backend: Backend) -> None:
        self.backend = backend
        super().__init__(plan, network, rank, dist.HashStore())
        for planned, group in self.groups.items():
            group.backend = backend.open(planned)
        self.shard_hosts = ControlGroup(self.shard_hosts.kind, [rank], 0)
        self._connected = True

    def _choose_backend(self) -> Backend:
        return self.backend
