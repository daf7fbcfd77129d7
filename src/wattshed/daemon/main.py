"""The daemon's start and end. Started in the background, it reports a failure on its output."""

import asyncio
import gc
import json
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from wattshed.client.connection import MAX_REQUEST_BYTES
from wattshed.config.home import Home
from wattshed.config.settings import Settings, read_settings
from wattshed.daemon.engine import Engine
from wattshed.daemon.server import Server
from wattshed.daemon.upkeep import Upkeep
from wattshed.host import sockets
from wattshed.host.files import try_lock
from wattshed.host.programs import set_process_name
from wattshed.model.errors import BadInputError, WattshedError
from wattshed.store.database import Store

_MAX_LOG_BYTES = 4 << 20
logger = logging.getLogger("wattshed.daemon")


def run_daemon(home: Home, ready: Callable[[], None] = lambda: None) -> bool:
    """Serve until told to stop. False at once if this queue already has a daemon."""
    home.create()
    if try_lock(home.lock) is None:
        return False
    os.umask(0o077)
    set_process_name("wattshed-daemon")
    _allow_many_connections()
    gc.set_threshold(100_000)  # Listing a long queue would otherwise be mostly collections.
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.raiseExceptions = False  # The log's disk may be full.
    store = Store(home.database)
    try:
        settings = _settings(home, store)
        asyncio.run(_serve(Engine(home, store, settings, _node_name(store)), ready))
    finally:
        store.close()
    return True


async def _serve(engine: Engine, ready: Callable[[], None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    upkeep = Upkeep(engine)
    await engine.begin()
    server = await asyncio.start_unix_server(
        Server(engine, upkeep, stopping.set).serve,
        sock=sockets.listen(engine.home.socket),
        limit=MAX_REQUEST_BYTES,
        backlog=1024,
    )
    logger.info("serving %s as pid %d", engine.home.path, os.getpid())
    ready()
    ticking = asyncio.create_task(upkeep.run())
    ticking.add_done_callback(lambda _: stopping.set())
    await stopping.wait()
    server.close()
    engine.close()
    with suppress(OSError):
        os.unlink(engine.home.socket)


def _settings(home: Home, store: Store) -> Settings:
    """A slip in the file must not keep anyone from their running jobs."""
    try:
        return read_settings(home.config)
    except BadInputError:
        if (last_good := store.fact("settings", Settings)) and store.live_jobs():
            return last_good
        raise


def _node_name(store: Store) -> str:
    """Kept from the first start, so that jobs are still ours after the host is renamed."""
    name = store.fact("node", str)
    if name is None:
        store.save((), {"node": (name := socket.gethostname().split(".")[0])})
    return name


def _allow_many_connections() -> None:
    """Each running job and each `wait` holds a descriptor. Jobs inherit the higher limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _log_to_file(home: Home) -> None:
    with suppress(OSError):
        if os.path.getsize(home.daemon_log) > _MAX_LOG_BYTES:
            os.replace(home.daemon_log, home.daemon_log + ".old")
    with suppress(OSError):
        os.dup2(os.open(home.daemon_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)


def main() -> None:
    home = Home(sys.argv[1])
    _log_to_file(home)
    try:
        run_daemon(home, ready=_hang_up)
    except (WattshedError, OSError) as error:
        logger.error("%s", error)
        status = error.exit_status if isinstance(error, WattshedError) else 1
        print(json.dumps({"error": str(error), "status": status}))
    except Exception as error:
        logger.exception("the daemon failed")
        message = f"the daemon failed ({error!r}). See {home.daemon_log}"
        print(json.dumps({"error": message, "status": 1}))


def _hang_up() -> None:
    """The client that started us waits for our output to close."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


if __name__ == "__main__":
    main()
