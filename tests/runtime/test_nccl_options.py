"""`make check-nccl`. These need a CUDA build of torch, but no GPU."""

import inspect

import pytest
import torch
import torch.distributed as dist

from skerry_worker.runtime.bootstrap.backend import Communicator
from skerry_worker.runtime.bootstrap.cuda import EDGE_SMS, nccl_options

pytestmark = pytest.mark.gpu


def test_each_group_gets_fresh_options_that_name_its_network():
    fabric, sockets, unnamed = (
        nccl_options(Communicator("shard", (0, 1), name, False, True))
        for name in ("IB", "Socket", "auto")
    )
    assert (fabric.config.net_name, sockets.config.net_name) == ("IB", "Socket")
    assert unnamed.config.net_name is None
    assert torch.cuda.nccl.version() >= (2, 17, 1)


def test_this_torch_has_what_the_backend_calls():
    assert {"pg_options", "device_id"} <= set(inspect.signature(dist.new_group).parameters)
    assert callable(dist.ProcessGroupNCCL.get_error)
    assert callable(dist.ProcessGroup.abort)
    for operator in ("addmm.dtype_out", "mm.dtype", "_fused_rms_norm", "_fused_rms_norm_backward"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "CUDA")
    assert torch._C._distributed_c10d.ErrorType.SUCCESS is not None


def test_a_pipelines_edge_may_hold_only_a_few_sms():
    edge = Communicator("pipeline", (0, 1), "auto", False, False)
    assert nccl_options(edge).config.max_ctas == EDGE_SMS
