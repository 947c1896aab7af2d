"""The parts of the manual that follow from the code. Run this file to write them anew."""

import re
import typing
from collections import defaultdict
from pathlib import Path

from kvferry.engine.protocol import lifecycle, limits, messages
from kvferry.transport import codec

PAGES = [Path(__file__).parents[2] / "docs" / name for name in ("guarantees.md", "internals/protocol.md")]
_SECTION = re.compile(r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end -->)")


def diagram(table):
    """Events that change nothing are left out, but for a new attempt."""
    edges = defaultdict(list)
    for (state, event), target in table.items():
        if target is not state or event in (lifecycle.Event.FETCH, lifecycle.Event.RESTART):
            edges[state, target].append(event)
    (first, _), *_ = edges
    lines = [f"{state} --> {target}: {', '.join(events)}" for (state, target), events in edges.items()]
    lines = [f"[*] --> {first}", *lines, f"{lifecycle.State.DONE} --> [*]"]
    return ["```mermaid", "stateDiagram-v2", *(f"    {line}" for line in lines), "```"]


def table(*rows):
    return [f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])]


def limits_table():
    bad_frame, forgotten = "The frame is refused whole.", "The oldest is forgotten, and is no longer `duplicate_id`."
    return table(
        ("What", "Limit", "Past it"),
        ("An id", f"{limits.MAX_ID_BYTES:,} bytes", "`ValueError`"),
        ("`meta`", f"{limits.MAX_META_BYTES >> 20} MiB packed, {limits.MAX_META_DEPTH} levels deep", "`ValueError`"),
        ("Ranks in a group", f"{limits.MAX_RANKS:,}", "`ValueError`"),
        ("Pending transfers in an engine", f"{limits.MAX_PENDING:,}", "`overloaded`"),
        ("Receives that wait for an offer, from one peer", f"{limits.MAX_PENDING:,}", "`overloaded`"),
        ("The same, from all peers", f"{limits.MAX_PARKED_BYTES >> 20} MiB of requests", "`overloaded`"),
        ("Sources of one fetch", f"{limits.MAX_SOURCES:,}", "`ValueError`"),
        ("Blocks that a fetch takes from one peer", f"{limits.MAX_KEYS:,}", "The next source goes on from there."),
        ("Reads of shared blocks, from all peers", f"{limits.MAX_PENDING:,}", "The reader goes on to its next source."),
        ("Idle connections that only fetches have used", f"{limits.MAX_IDLE_PEERS}", "The oldest is closed."),
        ("Finished ids that an engine remembers", f"{limits.MAX_REMEMBERED:,}", forgotten),
        ("A verdict's `evidence`", f"{limits.MAX_EVIDENCE} items", "The rest is left out."),
        ("A verdict's `detail`", f"{limits.MAX_DETAIL_CHARS:,} characters", "The rest is left out."),
        ("Unacknowledged bytes on one link", f"{limits.WINDOW_CHUNKS} of the largest chunks", "That link alone waits."),
        ("A frame", f"{codec.MAX_FRAME_BYTES >> 20} MiB", "The connection is closed."),
        ("A frame with several messages", f"{codec.MAX_BATCH_BYTES >> 10} KiB", bad_frame),
        ("An array in a frame", f"{codec.MAX_ITEMS:,} items", bad_frame),
        ("A text in a frame", f"{codec.MAX_TEXT_CHARS:,} characters", bad_frame),
        ("Nesting in a frame", "That of its message's fields", bad_frame),
    )


def messages_table():
    ways = {messages.ToSender: "to the sender", messages.ToReceiver: "to the receiver", messages.InGroup: "in a group"}
    rows = [
        (
            str(kind.__struct_config__.tag),
            f"`{kind.__name__}`",
            way,
            ", ".join(f"`{name}`" for name in kind.__struct_fields__),
        )
        for kinds, way in ways.items()
        for kind in typing.get_args(kinds)
    ]
    return [f"The wire version is {messages.WIRE_VERSION}.", "", *table(("Tag", "Message", "Goes", "Fields"), *rows)]


SECTIONS = {
    "receive": diagram(lifecycle.RECEIVE),
    "fetch": diagram(lifecycle.FETCH),
    "send": diagram(lifecycle.SEND),
    "save": diagram(lifecycle.SAVE),
    "limits": limits_table(),
    "messages": messages_table(),
}


def current(text):
    return _SECTION.sub(lambda found: found[1] + "\n".join(SECTIONS[found[2]]) + "\n" + found[3], text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page.read_text()))
