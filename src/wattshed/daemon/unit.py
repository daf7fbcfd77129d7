"""The systemd user unit that starts the daemon after a reboot."""

import os
import sys
from contextlib import suppress
from zlib import crc32

from wattshed.config.home import Home, default_home
from wattshed.host.files import write_atomically

_PASSED_ON = ("LD_LIBRARY_PATH", "WATTSHED_RUN_DIR", "WATTSHED_SYSFS")
_TEMPLATE = """\
[Unit]
Description=wattshed job queue

[Service]
ExecStart={command}
{environment}
# Jobs outlive the daemon, and the next one adopts them.
KillMode=process
OOMPolicy=continue
Restart=on-failure
RestartSec=2
# Bad settings, or a daemon that is already running.
RestartPreventExitStatus=2

[Install]
WantedBy=default.target
"""


def install_user_unit(home: Home) -> str:
    """Write the unit and enable it, as `systemctl --user enable` would. Returns its path."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    folder = os.path.join(config, "systemd", "user")
    wants = os.path.join(folder, "default.target.wants")
    os.makedirs(wants, exist_ok=True)
    path = os.path.join(folder, _unit_name(home))
    write_atomically(path, os.fsencode(_unit_text(home)), mode=0o644)
    link = os.path.join(wants, os.path.basename(path))
    with suppress(FileNotFoundError):
        os.unlink(link)
    os.symlink(path, link)
    return path


def _unit_name(home: Home) -> str:
    if home.path == default_home():
        return "wattshed.service"
    return f"wattshed-{crc32(os.fsencode(home.path)):08x}.service"


def _unit_text(home: Home) -> str:
    words = [sys.executable, "-m", "wattshed", "daemon", "start", "--foreground"]
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    variables["WATTSHED_HOME"] = home.path
    return _TEMPLATE.format(
        command=" ".join(_quoted(word).replace("$", "$$") for word in words),
        environment="\n".join(f"Environment={_quoted(f'{k}={v}')}" for k, v in variables.items()),
    )


def _quoted(text: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%")):
        text = text.replace(plain, escaped)
    return f'"{text}"'
