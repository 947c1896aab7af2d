"""The stored results of `collect`: table.csv, and the manifest that vouches for it."""

from __future__ import annotations

import codecs
import csv
import hashlib
import io
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.measure.case import TimingCase, TimingResult
from kvferry.engine.cli.measure.publish import dangling, publish

FORMAT = "kvferry-timings"
VERSION = 2
"""Version 1 lacks the column `busy_share`."""
TABLE = "table.csv"
MANIFEST = "manifest.json"

_COLUMNS = list(TimingResult(TimingCase("transfer", "", 0)).row())
_TEXT = "kind", "model", "device", "transport", "status", "error"
_READS = 3  # a reader may meet `collect` between its two files


class ModelProfile(NamedTuple):
    """What the table keeps of a model. `windows` has the tokens and row bytes of each sliding window."""

    fingerprint: str
    bytes_per_token: int
    state_bytes: int
    windows: list[list[int]]
    prefill_config: str | None = None
    """The hash of the config that recomputing was timed on."""

    def size_bytes(self, tokens: int) -> int:
        windows = sum(min(tokens, window) * row_bytes for window, row_bytes in self.windows)
        return tokens * self.bytes_per_token + self.state_bytes + windows


@dataclass
class TimingTable:
    """`cases` is all that were asked for, and `results` has those that have been tried."""

    runtime: dict[str, str]
    models: dict[str, ModelProfile] = field(default_factory=dict)
    cases: list[TimingCase] = field(default_factory=list)
    results: dict[TimingCase, TimingResult] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.results[case].row() for case in self.cases if case in self.results)
        data = text.getvalue().encode(errors="backslashreplace")
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "table_sha256": hashlib.sha256(data).hexdigest(),
            "runtime": self.runtime,
            "models": {name: profile._asdict() for name, profile in self.models.items()},
            "cases": [asdict(case) for case in self.cases],
        }
        manifest["sha256"] = _manifest_hash(manifest)
        publish(folder, {TABLE: data, MANIFEST: json.dumps(manifest, indent=1).encode() + b"\n"})

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None if the folder has neither file. Raises UsageError for a table that can't be trusted."""
        if dangling(folder, TABLE):
            raise _refusal(folder / TABLE, "is a link to nothing, as after a copy that left out hidden files")
        present = [name for name in (TABLE, MANIFEST) if (folder / name).exists()]
        if not present:
            return None
        if len(present) == 1:
            missing = MANIFEST if present == [TABLE] else TABLE
            raise _refusal(folder / missing, f"is missing, and {present[0]} can't be used without it")
        for _ in range(_READS):
            manifest, data = _manifest(folder / MANIFEST), (folder / TABLE).read_bytes()
            if hashlib.sha256(data).hexdigest() != manifest.get("table_sha256"):  # as Git or Windows may pass it on
                data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
            if hashlib.sha256(data).hexdigest() == manifest.get("table_sha256"):
                break
        else:
            raise _refusal(folder / TABLE, "has been edited or saved again: its hash is not the one in the manifest")
        try:
            results = map(_result, csv.DictReader(io.StringIO(data.decode(), newline="")))
            return cls(
                dict(manifest["runtime"]),
                {name: ModelProfile(**profile) for name, profile in manifest["models"].items()},
                [TimingCase(**case) for case in manifest["cases"]],
                {result.case: result for result in results},
            )
        except (AttributeError, KeyError, TypeError, ValueError, csv.Error) as error:
            raise _refusal(folder, f"does not hold a table of `kvferry collect` ({error!r})") from None


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _refusal(path, f"is not readable JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise _refusal(path, "is not a manifest of `kvferry collect`")
    if (version := manifest.get("version")) not in range(1, VERSION + 1):
        raise UsageError(
            f"{path} has version {version!r}, and this kvferry reads versions 1 to {VERSION}. "
            "Use the kvferry that wrote it, or collect into another folder."
        )
    if manifest.pop("sha256", None) != _manifest_hash(manifest):
        raise _refusal(path, "has been edited: its contents don't match its hash")
    return manifest


def _manifest_hash(manifest: dict[str, Any]) -> str:
    """Independent of spacing and of the order of keys."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _result(row: dict[str, str]) -> TimingResult:
    values: dict[str, Any] = {
        name: None if not row.get(name) else row[name] if name in _TEXT else json.loads(row[name].lower())
        for name in _COLUMNS
        if name != "status"
    }
    return TimingResult(TimingCase(**{each.name: values.pop(each.name) for each in fields(TimingCase)}), **values)


def _refusal(path: Path, why: str) -> UsageError:
    return UsageError(f"{path} {why}. Restore the files that `kvferry collect` wrote, or collect into another folder.")
