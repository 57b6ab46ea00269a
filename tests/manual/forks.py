"""Runs `fedsketch` commands in forks of one process, so that a script of many pays for the imports once.

python forks.py serve SOCKET MODULE...    imports the modules, and then waits for commands
python forks.py run SOCKET WORD...        stands for `fedsketch WORD...`, with this folder and these streams
"""

import importlib
import json
import os
import socket
import socketserver
import sys
from pathlib import Path


class _Command(socketserver.BaseRequestHandler):
    def handle(self):
        message, streams, _, _ = socket.recv_fds(self.request, 2**16, 3)
        folder, *words = json.loads(message)
        os.chdir(folder)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        code = importlib.import_module("fedsketch.cli").main(words)
        sys.stdout.flush()
        self.request.sendall(bytes([code]))


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


def serve(path, *modules):
    for module in modules:
        importlib.import_module(module)
    _Server(path, _Command).serve_forever()


def run(path, *words):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [json.dumps([str(Path.cwd()), *words]).encode()], [0, 1, 2])
        (code,) = connection.recv(1) or [1]  # a command that raises sends nothing
    return code


if __name__ == "__main__":
    sys.exit({"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:]))
