"""The steps of `wattshed power setup`, and what it says of each."""

import argparse
import codecs
import os
import pwd
import shlex
import sys
from collections.abc import Sequence

from wattshed.cli.output import note
from wattshed.cluster.membership import is_member
from wattshed.config.home import Home
from wattshed.config.power_switch import switch_power_control
from wattshed.hardware.knobs import install
from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.text import printable, quoted


def run_setup(arguments: argparse.Namespace) -> int:
    if arguments.root is None and os.geteuid() != 0:
        # sudo's own PATH seldom includes a virtual environment.
        command = shlex.join(["sudo", sys.executable, "-m", "wattshed", *sys.argv[1:]])
        raise BadInputError(f"installing the helper needs root. Run: {command}")
    user = _find_user(arguments.user or os.environ.get("SUDO_USER"))
    if arguments.remove:
        _remove(arguments.root)
    else:
        _install(arguments.root, arguments.group, user)
    if arguments.root is not None and not (arguments.home or os.environ.get("WATTSHED_HOME")):
        return 0  # The default queue lies outside that root.
    return _switch_as(user, arguments.home, on=not arguments.remove)


def _install(root: str | None, group: str, user: pwd.struct_passwd) -> None:
    run = install.run_program if root is None else _leave_to_reader
    command = install.install(root or "/", group, [user.pw_name] if user.pw_uid else [], run)
    print(printable(f"Installed the helper in {root or ''}{install.CODE}, for the group {group}."))
    if root is not None or install.has_systemd():
        install.start_service(run)
    else:
        install.start_by_hand(command)
        print(f"There is no systemd here. After each boot, run as root: {shlex.join(command)}")
    if root is None:
        install.wait_for_helper()


def _remove(root: str | None) -> None:
    if root is None and not install.has_systemd():
        install.stop_by_hand()
    elif install.is_installed(root or "/"):
        install.stop_service(install.run_program if root is None else _leave_to_reader)
    install.remove_files(root or "/")
    print("Removed the helper.")


def _leave_to_reader(command: Sequence[str]) -> None:
    print(f"Left to run: {shlex.join(command)}")


def _find_user(name: str | None) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(os.geteuid()) if name is None else pwd.getpwnam(name)
    except KeyError:
        raise BadInputError(f"there is no user {quoted(name or os.geteuid())} here.") from None


def _switch_as(user: pwd.struct_passwd, folder: str | None, on: bool) -> int:
    """A user's files are written with that user's rights, so that no link can mislead root."""
    codecs.lookup("utf-8-sig")  # Loaded now: the user may not be able to read root's Python.
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        if user.pw_uid != os.geteuid() and not Home(folder).system:
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
            os.environ["HOME"] = user.pw_dir
        home = Home(folder)
        if is_member(home):
            print("This node follows its head's config.toml. Set [power] control there.")
        else:
            switch_power_control(home, on)
            print(printable(f"Power control is {'on' if on else 'off'} in {home.config}."))
        sys.stdout.flush()
        status = 0
    except (WattshedError, OSError) as error:
        note(f"wattshed: {error}")
    finally:
        os._exit(status)
