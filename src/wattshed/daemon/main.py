"""The daemon's start and end. Started in the background, it reports a failure on its output."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from wattshed.cluster.membership import Membership, head_socket, nodes_socket, read_membership
from wattshed.cluster.programs import keep_link_running, keep_ray_running, stop_ray
from wattshed.cluster.wire import PULSE_S
from wattshed.config.home import DAEMON_REVISION, Home, system_link
from wattshed.config.settings import Settings, read_settings
from wattshed.daemon.accounting import Accountant
from wattshed.daemon.api.listener import Listener, Serve, failure
from wattshed.daemon.api.server import Server
from wattshed.daemon.cluster.head import Head
from wattshed.daemon.cluster.member import Member
from wattshed.daemon.engine import Engine
from wattshed.daemon.maintenance import (
    TICK_S,
    Reloader,
    Stop,
    clean_up,
    every,
    protect_files,
    put_back_settings,
    tick,
)
from wattshed.daemon.notices import WATCH_EVERY_S, watch_deadlines
from wattshed.daemon.recovery import require_undamaged
from wattshed.daemon.systemd import start_unit
from wattshed.host import sockets
from wattshed.host.files import kept_mode, lock_against_cleaners, remove, try_lock
from wattshed.host.inheritance import allow_many_files, shed_restrictions
from wattshed.host.programs import allocation_variable, set_process_name
from wattshed.model.errors import BadInputError, WattshedError
from wattshed.store.backup import Backup
from wattshed.store.database import Store

_MAX_LOG_BYTES = 4 << 20
_COLLECT_EVERY_S = 15.0
_CLEAN_UP_EVERY_S = 3600.0
logger = logging.getLogger("wattshed.daemon")


def run_daemon(home: Home, ready: Callable[[], None] | None = None) -> bool:
    """Serve until told to stop. False at once if this queue already has a daemon."""
    home.create()
    if (lock := try_lock(home.lock)) is None:
        return False
    with suppress(OSError):
        os.write(lock, b"%d\n" % DAEMON_REVISION)
    os.umask(0o077)
    lock_against_cleaners(home.path)
    put_back_settings(home)
    protect_files(home)
    set_process_name("wattshed-daemon")
    allow_many_files()  # Each running job and each `wait` holds one. Jobs inherit the limit.
    gc.set_threshold(100_000)  # Listing a long queue would otherwise be mostly collections.
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.raiseExceptions = False  # The log's disk may be full.
    if home.system:
        _announce(home)
    while asyncio.run(_serve(home, ready)):
        ready = None
    protect_files(home)
    return True


async def _serve(home: Home, ready: Callable[[], None] | None) -> bool:
    """Whether to start again."""
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[bool] = loop.create_future()

    def stop(restart: bool) -> None:
        if not stopped.done():
            stopped.set_result(restart)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stop, False)
    membership = read_membership(home)
    with ExitStack() as stack:
        serve: Serve
        if membership and membership.role == "member":
            member = stack.enter_context(closing(Member(home, membership, stop)))
            await _take_streams(stack, head_socket(home), member.serve_stream)
            node, serve = membership.name, member.answer
        else:
            node, serve = await _as_head(stack, home, membership, stop)
        stack.callback(remove, home.socket)
        stack.callback((await Listener(home, node, serve).start()).close)
        if membership and membership.secret:
            _run(stack, keep_ray_running(home), stop)
        logger.info("serving %s as pid %d", home.path, os.getpid())
        if ready:
            ready()
        await stopped
    if membership and membership.secret:
        await stop_ray(home)
    return stopped.result()


async def _as_head(
    stack: ExitStack, home: Home, membership: Membership | None, stop: Stop
) -> tuple[str, Serve]:
    """A queue of one machine is a head with no members."""
    require_undamaged(home)
    store = stack.enter_context(closing(Store(home.database, Backup(home.backup))))
    address = membership.address if membership else "127.0.0.1"
    engine = Engine(home, store, _settings(home, store), _node_name(store, membership), address)
    engine.on_broken = partial(stop, True)
    stack.callback(engine.close)
    head, reloader = Head(engine), Reloader(engine, stop)
    has_inherited = bool(engine.state.running)
    await engine.begin()
    accountant = Accountant(store, engine.state, engine.nodes, engine.jobs_in_memory, has_inherited)
    server = Server(engine, head, accountant, reloader, stop)
    if membership:
        await _take_streams(stack, nodes_socket(home), partial(head.serve_stream, server.answer))
        _run(stack, keep_link_running(home, head.note_transport), stop)
    for work in (
        every(TICK_S, partial(tick, engine, reloader, stop)),
        every(TICK_S, head.expire_lost_nodes),
        every(PULSE_S, head.ping),
        every(WATCH_EVERY_S, partial(watch_deadlines, engine)),
        every(TICK_S, accountant.look_at_the_cards),
        every(_COLLECT_EVERY_S, accountant.collect),
        every(_CLEAN_UP_EVERY_S, accountant.coarsen, first_s=_COLLECT_EVERY_S),
        every(_CLEAN_UP_EVERY_S, partial(clean_up, engine), first_s=TICK_S),
    ):
        _run(stack, work, stop)
    return engine.agent.name, server.answer


async def _take_streams(
    stack: ExitStack,
    path: str,
    serve_stream: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
) -> None:
    stack.callback((await asyncio.start_unix_server(serve_stream, sock=sockets.listen(path))).close)


def _run(stack: ExitStack, work: Coroutine[Any, Any, None], stop: Stop) -> None:
    """The daemon ends if this does."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: stop(False))
    stack.callback(task.cancel)


def _announce(home: Home) -> None:
    """Tell this host's clients where the system queue is."""
    link = system_link()
    with suppress(OSError):
        if not os.path.isdir(os.path.dirname(link)):
            os.makedirs(os.path.dirname(link))
            os.chmod(os.path.dirname(link), 0o755)
        remove(link)
        os.symlink(home.path, link)


def _settings(home: Home, store: Store) -> Settings:
    """A slip in the file must not keep anyone from their running jobs."""
    try:
        return read_settings(home.config)
    except BadInputError:
        if (last_good := store.fact("settings", Settings)) and store.live_jobs():
            return last_good
        raise


def _node_name(store: Store, membership: Membership | None) -> str:
    """Kept, so that jobs are still ours after the host is renamed."""
    name = store.fact("node", str)
    if name is None or (membership and store.next_id() == 1):
        name = (membership and membership.name) or sockets.host_name()
        store.save((), {"node": name})
    return name


def _log_to_file(home: Home) -> None:
    with suppress(OSError):
        if os.path.getsize(home.daemon_log) > _MAX_LOG_BYTES:
            os.replace(home.daemon_log, home.daemon_log + ".old")
    with suppress(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        os.dup2(os.open(home.daemon_log, flags, kept_mode(home.daemon_log)), 2)


def main() -> None:
    if not allocation_variable():  # There the restrictions are Slurm's.
        shed_restrictions()
    home = Home(sys.argv[1])
    _log_to_file(home)
    try:
        if allocation_variable() or not start_unit(home):  # The unit lies outside an allocation.
            run_daemon(home, ready=_close_output)
    except (WattshedError, OSError) as error:
        logger.error("%s", error)
        sys.stdout.buffer.write(failure(error))
    except Exception as error:
        logger.exception("the daemon failed")
        message = f"the daemon failed ({error!r}). See {home.daemon_log}"
        sys.stdout.buffer.write(failure(WattshedError(message)))


def _close_output() -> None:
    """The client that started us waits for our output to close."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


if __name__ == "__main__":
    main()
