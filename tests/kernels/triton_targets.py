"""Compile every variant of the kernel for one GPU, with none present, and print what the assembly holds.

A script, because a process that has Triton's interpreter on cannot compile.
"""

import json
import re
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvferry.kernels.triton_kernel import NUMBERS, move
from kvferry.kernels.triton_tiles import TILES

PTX = {"loads": r"ld\.global\S*\.(?:v2\.[bu]64|v4\.[bu]32)", "stores": r"st\.global\S*\.(?:v2\.[bu]64|v4\.[bu]32)"}
AMDGCN = {"loads": r"(?:global|flat)_load_dwordx4", "stores": r"(?:global|flat)_store_dwordx4"}


def build(name, tile):
    nvidia = name.startswith("sm_")
    target = GPUTarget("cuda", int(name[3:]), 32) if nvidia else GPUTarget("hip", name, 64)
    constants = dict(zip(("UNIT", "ROWS", "WORDS"), tile, strict=True))
    signature = {
        "call": "*i64",
        "sums": "*i64",
        **dict.fromkeys(NUMBERS, "i32"),
        **dict.fromkeys(constants, "constexpr"),
    }
    assert list(signature) == move.arg_names
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(2)}  # as a launch finds the two buffers
    kernel = triton.compile(ASTSource(move, signature, constants, aligned), target=target)
    text, patterns = (kernel.asm["ptx"], PTX) if nvidia else (kernel.asm["amdgcn"], AMDGCN)
    return {
        "tile": tile._asdict(),
        "binary_bytes": len(kernel.asm["cubin" if nvidia else "hsaco"]),
        "scratch_bytes": getattr(kernel.metadata, "global_scratch_size", 0),
        **{kind: len(re.findall(pattern, text)) for kind, pattern in patterns.items()},
    }


if __name__ == "__main__":
    print(json.dumps({name: [build(name, tile) for tile in TILES] for name in sys.argv[1:]}))
