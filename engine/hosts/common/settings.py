"""The settings of a server's engines, from a JSON object and the environment."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

from kvferry.engine.api.options import Keywords, Options
from kvferry.engine.layout.checks import require_int
from kvferry.transport.address import Tcp
from kvferry.transport.faults import FaultPlan

SECRET_VARIABLE = "KVFERRY_SECRET"

_ENGINE_KEYS = "transport", "kernels", "readback", "timeout_s", "lease_s", "max_repairs", "chunk_bytes", "insecure"
_TEXT_KEYS = "host", "weights", "secret_file"
_KEYS = (*_TEXT_KEYS, "port", "faults", *_ENGINE_KEYS)


@dataclass(frozen=True)
class EngineSettings:
    host: str
    port: int
    weights: str | None
    engine: Keywords = field(repr=False)

    @classmethod
    def read(
        cls, given: Mapping[str, Any], source: str, default_host: Callable[[bool], str], others: Collection[str] = ()
    ) -> Self:
        """Raises ValueError for a setting that is unknown or wrong. `source` says where users write them.

        `default_host` is told whether the engine may listen beyond loopback. The adapter reads the `others` itself.
        """
        keys = sorted([*_KEYS, *others])
        if "secret" in given:
            raise ValueError(f"other users can read a command line: set {SECRET_VARIABLE} or secret_file, not secret")
        if unknown := sorted(set(given) - set(keys)):
            close = "".join(f" Did you mean {key!r}?" for key in difflib.get_close_matches(str(unknown[0]), keys, 1))
            raise ValueError(f"{source} has unknown keys {unknown}.{close} It takes {keys}")
        for key in _TEXT_KEYS:
            if key in given and not (isinstance(given[key], str) and given[key]):
                raise ValueError(f"{key} must be a string that is not empty, not {given[key]!r}")
        port = require_int("port", given.get("port", 0), 0)
        engine = {key: given[key] for key in _ENGINE_KEYS if key in given}
        engine |= {"secret": _secret(given.get("secret_file")), "faults": _faults(given.get("faults"))}
        guarded = Options(**engine).guarded
        host = given.get("host") or default_host(guarded)
        _check_host(Tcp(host, 0), guarded=guarded)
        return cls(host, port, given.get("weights"), cast(Keywords, engine))

    @property
    def beyond_loopback(self) -> bool:
        """Whether a request may name a peer on another machine."""
        return self.engine.get("secret") is not None or self.engine.get("insecure", False)

    def ports(self, slot: int) -> tuple[int, int]:
        """The control and data ports of the instance's n-th worker, or zeros for any free ones."""
        if not self.port:
            return 0, 0
        if (control := self.port + 2 * slot) >= 65535:
            raise ValueError(f"port {self.port} is too high: worker {slot} needs ports {control} and {control + 1}")
        return control, control + 1


def _check_host(address: Tcp, *, guarded: bool) -> None:
    """Now, rather than when the weights have been loaded. The engine checks a name once it has resolved it."""
    if address.wildcard:
        raise ValueError(f"host must be an address that decode instances can dial, not {address.host}")
    if address.ip is not None and not address.loopback and not guarded:
        raise ValueError(f'host {address.host} is beyond loopback: set {SECRET_VARIABLE}, secret_file or "insecure"')


def _secret(path: str | None) -> str | None:
    if path is None:
        return os.environ.get(SECRET_VARIABLE) or None
    try:
        return Path(path).read_text().strip()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"can't read secret_file {path!r}: {type(error).__name__}") from None


def _faults(arguments: Any) -> FaultPlan | None:
    try:
        return None if arguments is None else FaultPlan(**arguments)
    except (AttributeError, TypeError) as error:
        raise ValueError(f'faults holds arguments of FaultPlan, like {{"chances": {{"skip": 0.1}}}}: {error}') from None
