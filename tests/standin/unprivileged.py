"""A queue that is not root's, beside the root helper, installed under a scratch root."""

import grp
from contextlib import contextmanager

from tests.standin.running import started
from wattshed.hardware.knobs import install

NOBODY = 65534
# It may read any file, since this Python may lie in root's home, and has no other privilege.
AS_NOBODY = [
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


@contextmanager
def root_helper(root):
    command = install.install(str(root), grp.getgrgid(NOBODY).gr_name, [], lambda words: None)
    with started(
        [f"{root}{word}" if word == install.PROGRAM else word for word in command]
    ) as helper:
        install.wait_for_helper()
        yield helper
        helper.terminate()
        helper.wait()
