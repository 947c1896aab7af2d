"""What a send waits for on a busy prefill instance, on the stand-in for a GPU."""

from functools import partial

import pytest
import seam.devices
from transports import gpu  # noqa: F401
from vllm_standins import ASK, Request


@pytest.mark.parametrize("later_passes", [0, 1, 3])
def test_a_send_waits_for_the_pass_that_wrote_its_blocks_and_for_no_later_one(gpu, start, monkeypatch, later_passes):  # noqa: F811
    seam.devices.record_between_passes(monkeypatch, gpu.default.record_event)
    with gpu.hosting():
        prefill = start()
    decode, offered, other = start(), Request(100, ASK), Request(50)
    unrelated = partial(gpu.default.launch, bytes)
    prefill.admit(offered)
    prefill.admit(other)
    prefill.step(offered, forward=partial(gpu.default.launch, partial(prefill.compute, offered, 100)))
    offered.num_computed_tokens = 100
    for _ in range(later_passes):
        prefill.step(other, forward=unrelated)
    request, pending = Request(100, prefill.finish(offered)[1]), []
    prefill.step(other, forward=lambda: (pending.append(prefill.workers[0].engine.stats()["pending"]), unrelated()))
    assert pending == [1]
    decode.admit(request)
    decode.wait(request)
    assert decode.holds(request, 100)
    assert gpu.default.depth == later_passes + 1
