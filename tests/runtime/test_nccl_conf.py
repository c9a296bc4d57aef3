"""The preflight and the ranks read NCCL's files as NCCL does."""

from unittest.mock import Mock

import pytest

from skerry_worker.errors import InputError
from skerry_worker.nccl_conf import from_files
from skerry_worker.runtime.bootstrap.interfaces import socket_interface


def test_the_first_line_wins_and_the_users_file_goes_before_the_systems(tmp_path):
    (own := tmp_path / ".nccl.conf").write_text("NCCL_NET=IB\nNCCL_NET=Socket\n")
    (system := tmp_path / "system.conf").write_text("NCCL_NET=Plugin\nNCCL_DEBUG=WARN\n")
    found = from_files({"HOME": str(tmp_path)}, system)
    assert found == {"NCCL_NET": ("IB", own), "NCCL_DEBUG": ("WARN", system)}


def test_gloo_takes_the_interface_that_the_preflight_checked(tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME==absent0\n")
    with pytest.raises(InputError, match="matches =absent0"):
        socket_interface(Mock(node="127.0.0.1", socket_ifname=None), {"HOME": str(tmp_path)})
