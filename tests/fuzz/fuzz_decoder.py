"""An atheris target for the frame decoder. It takes libFuzzer's flags, and needs `pip install atheris`.

python tests/fuzz/fuzz_decoder.py -max_total_time=300 -rss_limit_mb=512 -malloc_limit_mb=64
"""

import sys
import tempfile
from pathlib import Path

import atheris
import msgpack

with atheris.instrument_imports(include=["kvferry.transport.codec"]):
    from frame_checks import CODEC, TAGS, check_frame, example, framed


def check(data):
    """As a frame, and as the batch inside one, since the fuzzer can't guess a checksum."""
    check_frame(data)
    check_frame(framed(data))


def main():
    with tempfile.TemporaryDirectory(prefix="kvferry-corpus-") as corpus:
        for kind in TAGS.values():
            [frame] = CODEC.encode([example(kind)])
            Path(corpus, kind.__name__).write_bytes(msgpack.unpackb(frame)[1][1])
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
