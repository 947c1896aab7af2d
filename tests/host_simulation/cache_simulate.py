"""Runs hosts of the toy model on real engines, prefix caches and disk stores, in one world for each seed.

python tests/host_simulation/cache_simulate.py --seeds 0:2000
python tests/host_simulation/cache_simulate.py --seeds 1234 --trace
"""

import gc
import logging
import sys

import seeds
import torch
from cache_world import play

SCRIPT = "tests/host_simulation/cache_simulate.py"

if __name__ == "__main__":
    logging.getLogger("kvferry").setLevel(logging.ERROR)  # each failed transfer would warn
    torch.set_num_threads(1)
    gc.freeze()  # or each full collection would walk all of torch
    sys.exit(seeds.main(play, SCRIPT))
