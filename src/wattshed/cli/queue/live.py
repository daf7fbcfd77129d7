"""`top` and `web`: the queue, live, in a terminal, in a browser, and as Prometheus metrics."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from functools import partial
from typing import TYPE_CHECKING
from zlib import crc32

import msgspec

from wattshed.cli.output import note, print_json, terminal_width, warn
from wattshed.cli.parsing import Parser
from wattshed.cli.queue.session import connect
from wattshed.client import logs
from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.model.errors import WattshedError
from wattshed.model.measurements.history import History
from wattshed.report.board import read_board
from wattshed.report.feed import Feed

if TYPE_CHECKING:
    from wattshed.web.routes import Routes
    from wattshed.web.server import Server

_USUAL_PORT = 9288
_OTHER_PORTS = 600
_FRAME_S = 0.25
_PIPE_WIDTH = 160


def configure_top(parser: Parser) -> None:
    parser.describe(_top, "wattshed top", "wattshed top --json")
    parser.add_json()


def configure_web(parser: Parser) -> None:
    parser.describe(_web, "wattshed web", "wattshed web --port 9300")
    text = f"on 127.0.0.1; 0 for any (default: {_USUAL_PORT}, or one of your own if that is taken)"
    parser.add_count("--port", 0, 65535, text)
    parser.add_flag("--any-user", "let other users in with the token, as a reverse proxy needs")


class _PassiveConnection(Connection):
    """For a view that stays open: it prints nothing, and leaves a stopped daemon stopped."""

    def ask_raw(self, op: str, /, *, start: bool = False, **fields: object) -> bytes:
        return super().ask_raw(op, start=False, **fields)

    def feed(self) -> Feed:
        return Feed(self.ask, partial(logs.tail, self))

    def history(self, since_s: float, until_s: float | None) -> History:
        answer = self.ask_raw("history", since_s=since_s, until_s=until_s)
        return msgspec.json.decode(answer, type=History)


def _top(arguments: argparse.Namespace) -> None:
    from rich.console import Console

    from wattshed.report.top.screen import Screen, still
    from wattshed.report.top.terminal import Terminal, encoded

    connect().ask("status")
    feed = _PassiveConnection(Home()).feed()
    console = Console(highlight=False)
    if arguments.json:
        print_json(msgspec.to_builtins(read_board(feed.ask)))
    elif not sys.stdout.isatty() or console.is_dumb_terminal:
        for line in still(read_board(feed.ask), terminal_width() or _PIPE_WIDTH):
            print(encoded(console, line).rstrip())
    else:
        screen = Screen(feed)
        feed.board(_FRAME_S)
        with Terminal(console) as terminal:
            terminal.draw(screen.lines(*terminal.size()))
            while "q" not in (keys := terminal.keys(_FRAME_S)):
                for key in keys:
                    screen.press(key)
                terminal.draw(screen.lines(*terminal.size()))


def _web(arguments: argparse.Namespace) -> None:
    from wattshed.web.routes import Routes
    from wattshed.web.token_file import kept_token, token_path

    connection, path = _PassiveConnection(Home()), token_path()
    routes = Routes(connection.feed(), connection.history)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    with _listening(arguments.port, routes, kept_token(path), path) as server:
        server.any_user = arguments.any_user
        print(server.url, flush=True)
        note(f"Metrics are at /metrics, with the same token. It is kept in {path}")
        try:
            connect().ask("status")
        except WattshedError as error:
            warn(str(error))
        server.serve_forever()


def _listening(port: int | None, routes: Routes, token: str, path: str) -> Server:
    """Where the usual port is taken, the next choice goes by the token's path. So it is the same
    at each start, and the users of a host do not take each other's."""
    from wattshed.web.server import Server

    own = _USUAL_PORT + 1 + crc32(os.fsencode(path)) % _OTHER_PORTS
    for each in (_USUAL_PORT, *range(own, own + 20)) if port is None else (port,):
        try:
            return Server(each, routes, token)
        except OSError as error:
            cause = f"cannot listen on port {each}: {error.strerror}."
    raise WattshedError(f"{cause} Give another --port.")
