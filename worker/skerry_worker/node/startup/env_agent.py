"""What the raylet runs for Ray's runtime environment agent, which Skerry's jobs never ask.

It becomes that agent when somebody first connects. The raylet then asks again by itself.
"""

import os
import select
import socket
import sys

LOOK_S = 2.0

if __name__ == "__main__":
    arguments, raylet = sys.argv[1:], int(os.environ["RAY_RAYLET_PID"])
    options = dict(argument.partition("=")[::2] for argument in arguments)
    host, port = options["--node-ip-address"], int(options["--runtime-env-agent-port"])
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        while not select.select([listener], [], [], LOOK_S)[0]:
            if os.getppid() != raylet:
                sys.exit()
    os.execv(sys.executable, [sys.executable, "-u", *arguments])
