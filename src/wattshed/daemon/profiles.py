"""The profiles that `power sweep` leaves in the queue's folder."""

import logging
import os
import time
from contextlib import suppress

from wattshed.config.profile_file import read_profile
from wattshed.control import events
from wattshed.daemon.engine import Engine
from wattshed.model.errors import BadInputError

logger = logging.getLogger(__name__)


class ProfileFolder:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stamps: dict[str, int] = {}

    def import_new(self) -> None:
        with suppress(OSError), os.scandir(self._engine.home.profiles) as entries:
            for entry in entries:
                stamp = entry.stat().st_mtime_ns
                if entry.name.endswith(".json") and self._stamps.get(entry.name) != stamp:
                    self._stamps[entry.name] = stamp
                    self._import(entry.path)

    def _import(self, path: str) -> None:
        try:
            file = read_profile(path)
        except BadInputError as error:
            logger.warning("%s", error)
            return
        if file.command and file.directory:
            event = events.Profiled(time.time(), file.command, file.directory, file.profile)
            self._engine.dispatch(event)
