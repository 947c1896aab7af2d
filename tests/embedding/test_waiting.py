"""Requests get blocks in order of arrival, and a cancel never frees pages that are being written."""

import asyncio

import pytest
from scheduler_rig import answer, cancelled, open_workers, turns
from support import RECURRENT, SPEC, WINDOWED, make_pool, prompt, until

from kvferry.engine import PoolExhausted, PrefixCache, Scheduler

KINDS = pytest.mark.parametrize("spec", [SPEC, WINDOWED, RECURRENT], ids=["full", "window", "state"])


async def test_short_prompts_dont_pass_a_long_one():
    async with open_workers(blocks=8) as [worker]:
        order = []

        async def request(length, seed):
            async with worker.reserve(length, seed):
                order.append(seed)

        async with worker.reserve(16):
            tasks = [asyncio.create_task(request(length, seed)) for seed, length in enumerate([128, 1, 1], 1)]
            await turns()
            assert (order, worker.scheduler.stats()["waiting"]) == ([], 3)
        await asyncio.gather(*tasks)
        assert (order, worker.scheduler.stats()["waits"]) == ([1, 2, 3], 3)


@pytest.mark.parametrize("delay", range(5))
async def test_a_waiter_that_is_cancelled_around_its_wake_up_passes_its_turn_on(delay):
    async with open_workers(blocks=8) as [worker]:
        async with worker.reserve(128):
            first, second = (asyncio.create_task(answer(worker.reserve(128, seed))) for seed in (1, 2))
            await turns()
        await turns(delay)
        first.cancel()
        assert await cancelled(first)
        await second


async def test_a_prompt_that_can_never_fit_is_refused_while_others_hold_blocks():
    async with open_workers(blocks=8) as [worker], worker.reserve(16):
        with pytest.raises(PoolExhausted, match="never fit"):
            await answer(worker.reserve(129, 1))
        await answer(worker.reserve(100, 1))


async def test_blocks_that_others_held_wake_a_waiter_once_their_transfer_has_ended():
    async with open_workers(blocks=8) as [worker]:
        with worker.cache.reserve(prompt(128), salt=b"") as extent:
            sending = worker.engine.send("own", extent, ready=0)
            waiting = asyncio.create_task(answer(worker.reserve(16, 1)))
            await turns()
        await turns()
        assert worker.scheduler.stats()["waiting"] == 1
        sending.cancel()
        await waiting


@KINDS
async def test_answers_that_outgrow_the_pool_together_all_finish(spec):
    async with open_workers(spec, 6) as [worker]:
        await asyncio.gather(*(answer(worker.reserve(15, seed), 40) for seed in range(5)))
        assert worker.scheduler.stats()["preemptions"]


async def test_prompts_that_all_lack_a_window_block_all_finish():
    """Each holds the two blocks of its last window, and needs a third to compute. Together they fill the pool."""
    async with open_workers(WINDOWED, {"full": 64, "window": 6}) as [worker]:
        all_admitted = asyncio.Barrier(3)

        async def request(seed):
            async with worker.reserve(160, seed) as generation:
                await all_admitted.wait()
                assert await generation.next_token() == prompt(161, seed)[160]

        await asyncio.gather(*map(request, range(3)))
        assert worker.scheduler.stats()["preemptions"]


async def test_a_window_that_can_never_be_computed_is_refused():
    async with open_workers(WINDOWED, {"full": 64, "window": 2}) as [worker]:
        with pytest.raises(PoolExhausted, match=r"group 'window'.*never fit"):
            await answer(worker.reserve(160))


async def test_blocks_stay_held_through_any_number_of_cancels_until_the_model_has_stopped():
    async with open_workers(blocks=8) as [worker]:
        worker.go.clear()
        running, queued = (asyncio.create_task(answer(worker.reserve(64, seed))) for seed in (0, 1))
        await until(lambda: worker.steps)
        queued.cancel()
        assert await cancelled(queued)
        for _ in range(3):
            running.cancel()
            await turns()
        assert (running.done(), worker.cache.free_blocks) == (False, 4)
        worker.go.set()
        assert await cancelled(running)
        assert worker.steps == [(0, 32)]


async def test_leaving_the_block_keeps_the_pages_that_another_task_is_writing():
    async with open_workers(blocks=8) as [worker]:
        worker.go.clear()
        async with worker.reserve(64) as generation:
            orphan = asyncio.create_task(generation.next_token())
            await until(lambda: worker.steps)
            with pytest.raises(RuntimeError, match="another task"):
                await generation.next_token()
        assert worker.cache.free_blocks == 4
        worker.go.set()
        await orphan
        with pytest.raises(RuntimeError, match="has ended"):
            await generation.next_token()


@KINDS
@pytest.mark.parametrize("trouble", ["cancel", "error"])
async def test_a_generation_goes_on_after_an_interrupted_step(spec, trouble):
    """The step has moved recurrent state, so running it again on top of that would be wrong."""
    async with open_workers(spec) as [worker], worker.reserve(40) as generation:
        tokens = [await generation.next_token()]
        step, loop = asyncio.create_task(generation.next_token()), asyncio.get_running_loop()
        worker.after_write = (lambda: 1 / 0) if trouble == "error" else lambda: loop.call_soon_threadsafe(step.cancel)
        with pytest.raises(ZeroDivisionError if trouble == "error" else asyncio.CancelledError):
            await step
        worker.after_write = lambda: None
        tokens += [await generation.next_token() for _ in range(2)]
        assert tokens == prompt(43)[40:]


async def test_no_step_runs_on_pages_that_a_receive_is_writing():
    async with open_workers() as [worker], open_workers() as [other], worker.reserve(40) as generation:
        receiving = worker.engine.receive("own", generation.extent, source=other.engine.address)
        with pytest.raises(ValueError, match="receive is writing"):
            await generation.next_token()
        receiving.cancel()
        await receiving
        assert worker.steps == []


async def test_bad_arguments_are_refused_before_they_queue():
    async with open_workers() as [worker]:
        engine, cache, forward = worker.engine, worker.cache, worker.forward
        for error, cause, call in [
            (TypeError, "needs an Engine", lambda: Scheduler(None, cache, forward)),
            (ValueError, "another pool", lambda: Scheduler(engine, PrefixCache(make_pool()), forward)),
            (TypeError, "forward", lambda: Scheduler(engine, cache, None)),
            (ValueError, "step_tokens", lambda: Scheduler(engine, cache, forward, step_tokens=0)),
        ]:
            with pytest.raises(error, match=cause):
                call()
        with pytest.raises(ValueError, match="at least one token"):
            await worker.prefill("empty", 0)
        with pytest.raises(TypeError, match="salt"):
            await worker.scheduler.prefill("salt", [1], salt="")
        with pytest.raises(TypeError, match="the token that `forward` returns"):
            await answer(Scheduler(engine, cache, lambda *_: None).reserve([1], salt=b"0"))
