"""A stand-in for Docker's client, with a daemon that the test runs. It opens no socket.

As in Docker, a container is the daemon's child, an attached client passes TERM on to it, and
`kill` returns once it has ended. Each container is a folder under the daemon's, which `-H` or
DOCKER_HOST names. The image is always "image", and what follows it runs on this host.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def daemon(folder):
    running, is_over = {}, threading.Event()

    def serve():
        while not is_over.wait(0.02):
            for words in folder.glob("*/words"):
                if (container := words.parent) not in running:
                    command = json.loads(words.read_text())
                    running[container] = subprocess.Popen(command[command.index("image") + 1 :])
                if (status := running[container].poll()) is not None:
                    _write(container / "status", str(status if status >= 0 else 128 - status))
                for request in container.glob("SIG*"):
                    running[container].send_signal(signal.Signals[request.name])
                    request.unlink()

    folder.mkdir()
    (thread := threading.Thread(target=serve)).start()
    try:
        yield running
    finally:
        is_over.set()
        thread.join()
        for process in running.values():
            process.kill()
            process.wait()


def _write(path, text):
    path.with_name("new").write_text(text)
    path.with_name("new").replace(path)


def _wait(container):
    while True:
        with suppress(FileNotFoundError):
            return int((container / "status").read_text())
        time.sleep(0.02)


def _run(container, words):
    signal.signal(signal.SIGTERM, lambda *_: (container / "SIGTERM").touch())
    container.mkdir()
    _write(container / "words", json.dumps(words))
    return print(container.name) if "-d" in words else _wait(container)


def main(words):
    host, words = (words[1], words[2:]) if words[0] == "-H" else (os.environ["DOCKER_HOST"], words)
    match words:
        case ["run", *rest]:
            return _run(Path(host, os.urandom(6).hex()), rest)
        case ["ps", "-aq", "--filter", wanted]:
            for each in Path(host).glob("*/words"):
                if wanted.removeprefix("label=") in json.loads(each.read_text()):
                    print(each.parent.name)
        case ["wait", name]:
            print(_wait(Path(host, name)))
        case ["stop", "-t", _, *names] | ["kill", *names]:
            for name in names:
                Path(host, name, "SIGKILL" if words[0] == "kill" else "SIGTERM").touch()
                _wait(Path(host, name))
        case _:
            return f"unknown command: {words}"
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
