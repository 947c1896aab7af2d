"""An atheris target for the frame decoder. It takes libFuzzer's flags, and needs `pip install atheris`.

python tests/fuzz/fuzz_decoder.py -max_total_time=300 -rss_limit_mb=512 -malloc_limit_mb=64
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["kvferry.transport.codec"]):
    from frame_checks import CODEC, TAGS, check_frame, example


def main():
    with tempfile.TemporaryDirectory(prefix="kvferry-corpus-") as corpus:
        for kind in TAGS.values():
            Path(corpus, kind.__name__).write_bytes(*CODEC.encode([example(kind)]))
        atheris.Setup([*sys.argv, corpus], check_frame)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
