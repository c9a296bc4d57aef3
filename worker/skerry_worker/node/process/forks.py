"""The owner's side of a fork server."""

import os
import secrets
import socket
import subprocess
import sys

import psutil


class ForkServer:
    """Children may be asked for at once: they start when `module.preload()` has returned."""

    def __init__(self, module: str) -> None:
        # In the abstract namespace, which leaves no file behind.
        self.address = f"\0skerry-{secrets.token_hex(8)}"
        # With the first, torch.cuda.is_available() does not initialise the driver.
        environment = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OMP_NUM_THREADS": "1"}
        environment["USE_HUB_KERNELS"] = "NO"  # some models would fetch code from the Hub
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen(socket.SOMAXCONN)
            descriptor = listener.fileno()
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-Pum",
                    "skerry_worker.node.process.server",
                    str(descriptor),
                    module,
                ],
                stdin=subprocess.PIPE,
                pass_fds=[descriptor],
                env=os.environ | environment,
                start_new_session=True,  # Ray kills a dead owner's group, and ranks should go on
            )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    @property
    def busy(self) -> bool:
        return self.alive and bool(psutil.Process(self.process.pid).children())

    def close(self) -> None:
        """Ends the server, and with it every child."""
        try:
            self.process.communicate(timeout=1)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait(10)
