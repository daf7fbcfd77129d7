"""Loaded first by every Python that wattshed starts for Ray, to keep Ray from looking outside.

To learn its own address, Ray connects a socket to a public DNS server, even when it has been told.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _OwnAddress:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "ray._common.network_utils" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_replace(module: ModuleType) -> None:
                execute(module)
                own = os.environ["RAY_WATTSHED_ADDRESS"]
                vars(module)["node_ip_address_from_perspective"] = lambda address=None: own

            vars(spec.loader)["exec_module"] = execute_and_replace
        return spec


if "RAY_WATTSHED_ADDRESS" in os.environ and not getattr(sys, "wattshed_confined", False):
    vars(sys)["wattshed_confined"] = True
    sys.meta_path.insert(0, _OwnAddress())
    # Ray fails to import where the first is installed without its library. Given the second, it
    # opens a port for remote clients, which no option closes.
    sys.modules.update(dict.fromkeys(("amdsmi", "grpc")))  # type: ignore[arg-type]
