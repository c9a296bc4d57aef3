"""`make check-nccl`. These need a CUDA build of torch, but no GPU."""

import inspect
import json

import pytest
import torch
import torch.distributed as dist

from skerry_worker.bootstrap.cuda import CudaBackend, nccl_options

pytestmark = pytest.mark.gpu


def test_each_group_gets_fresh_options_that_name_its_network():
    fabric, sockets, unnamed = map(nccl_options, ["IB", "Socket", "auto"])
    assert (fabric.config.net_name, sockets.config.net_name) == ("IB", "Socket")
    assert unnamed.config.net_name is None
    assert torch.cuda.nccl.version() >= (2, 17, 1)


def test_this_torch_has_what_the_backend_calls():
    assert {"pg_options", "device_id"} <= set(inspect.signature(dist.new_group).parameters)
    assert callable(dist.ProcessGroupNCCL.get_error)
    assert torch._C._distributed_c10d.ErrorType.SUCCESS is not None


def test_the_flight_recorder_answers_with_nothing_under_way():
    assert CudaBackend.unfinished(None) == {}
    assert "version" in json.loads(torch._C._distributed_c10d._dump_nccl_trace_json())
