"""The serving loop gives a single process's tokens whatever happens on the way, and leaves nothing behind."""

import asyncio
import multiprocessing
import random
import runpy
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import seam.bugs
import seam.models
import tokenizers
import transformers
from serving.answer import Answer
from serving.messages import Request, Settings
from serving.router import WorkerError, open_router
from serving_rig import VOCAB, ask, cut, greedy, idle_reports, router_in_this_process, save_model, words
from support import until

from kvferry.engine import Engine, Scheduler
from kvferry.engine.hosts.transformers import PagedModel
from kvferry.transport.faults import KINDS

SMALL = {"block_tokens": 4, "step_tokens": 16}
FAULTY = {"faults": dict.fromkeys(KINDS, 0.03), "max_repairs": 1}
STOPS = [[token] for token in range(0, VOCAB, 32)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_model("llama", folder), str(folder)


async def converse(router, number, turns):
    """A chat whose client sometimes hangs up, at a random moment or after a few tokens. Returns its turns."""
    rng, tokens, done = random.Random(number), words(24, "system"), []
    for turn in range(turns):
        request = Request(tokens + words(rng.randrange(1, 30), f"{number} {turn}"), 10, STOPS)
        if rng.random() < 0.4:
            with suppress(TimeoutError):
                await asyncio.wait_for(ask(router, request, hang_up_after=3), 10 ** rng.uniform(-3, 0.5))
        answer, last = await ask(router, request)
        done.append((request, answer, last))
        tokens = request.tokens + answer
    return done


def assert_single_process_tokens(model, chats):
    for request, answer, last in (turn for chat in chats for turn in chat):
        assert (answer, last.finish) == cut(greedy(model, request.tokens, request.max_new_tokens), request.stop)


async def test_twenty_conversations_with_faults_and_cancels_and_then_without_a_prefill_process(llama):
    model, folder = llama
    async with open_router(Settings(folder, pool_tokens=400, **SMALL, **FAULTY)) as router:
        chats = await asyncio.gather(*(converse(router, number, turns=3) for number in range(20)))
        prefill, decode = await idle_reports(router)

        late = asyncio.gather(*(converse(router, number, turns=2) for number in range(20, 24)))
        await asyncio.sleep(0.02)
        next(child for child in multiprocessing.active_children() if child.name == "prefill").kill()
        chats += await late
        alone = await router.decode.report()
    assert not multiprocessing.active_children()
    assert_single_process_tokens(model, chats)
    assert alone["free_blocks"] == alone["num_blocks"]
    assert {last.finish for chat in chats for _, _, last in chat} == {"stop", "length"}
    assert min(prefill["waits"], prefill["reused_tokens"], decode["reused_tokens"], decode["cancels"]) > 0
    assert min(decode["engine"]["repairs"], decode["engine"]["receives"]["verified"], decode["recomputed_tokens"]) > 0


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
async def test_windows_and_recurrent_state(family, tmp_path):
    model = save_model(family, tmp_path)
    async with router_in_this_process(Settings(str(tmp_path), pool_tokens=1024, **SMALL, **FAULTY)) as router:
        chats = await asyncio.gather(*(converse(router, number, turns=2) for number in range(5)))
        _, decode = await idle_reports(router)
    assert_single_process_tokens(model, chats)
    assert decode["engine"]["receives"]["verified"]


async def test_the_comparison_notices_damage_that_gets_past_the_gate(llama, monkeypatch):
    model, folder = llama
    seam.bugs.commit_without_verdict(monkeypatch)
    async with router_in_this_process(Settings(folder, **SMALL, faults={"skip": 1.0})) as router:
        answer, _ = await ask(router, Request(words(50, 0), 10))
    assert answer != greedy(model, words(50, 0), 10)


async def test_the_next_turn_reuses_generated_tokens_and_another_tenant_reuses_nothing(llama):
    model, folder = llama
    async with router_in_this_process(Settings(folder, **SMALL)) as router:
        answer, _ = await ask(router, Request(words(20, 0), 13))
        tokens = words(20, 0) + answer + words(7, 1)
        for tenant, reused in ("", 32), ("other", 0):
            answer, last = await ask(router, Request(tokens, 5, tenant=tenant))
            assert (answer, last.reused_tokens) == (greedy(model, tokens, 5), reused)
        _, decode = await idle_reports(router)
    assert decode["engine"]["tokens_admitted"] == 20 + 8 + 40


async def test_answers_that_outgrow_the_pool_together_take_turns_and_one_that_cant_fit_fails_alone(llama):
    model, folder = llama
    async with router_in_this_process(Settings(folder, pool_tokens=48, **SMALL)) as router:
        requests = [Request(words(10, seed), 30) for seed in range(4)]
        bad = [Request(words(49, 0), 1), Request(words(40, 0), 30), Request([VOCAB], 1)]
        results = await asyncio.gather(*(ask(router, each) for each in requests + bad), return_exceptions=True)
        _, decode = await idle_reports(router)
    assert [answer for answer, _ in results[:4]] == [greedy(model, each.tokens, 30) for each in requests]
    assert decode["preemptions"] > 1
    never = "a request of 13 blocks can never fit"
    for error, cause in zip(results[4:], [never, never, "out of range"], strict=True):
        assert isinstance(error, WorkerError)
        assert cause in str(error)


async def test_a_cancel_during_prefill_keeps_the_blocks_until_the_model_stops_and_skips_the_rest(llama, monkeypatch):
    go, chunks = threading.Event(), []

    def hold(paged):
        chunks.append(paged.cache)
        go.wait(60)

    seam.models.before_forward(monkeypatch, hold)
    async with router_in_this_process(Settings(llama[1], **SMALL)) as router:
        asking = asyncio.create_task(ask(router, Request(words(100, 0), 5)))
        await until(lambda: chunks, 60)
        asking.cancel()
        await asyncio.sleep(0.2)
        held_blocks = chunks[0].pool.num_blocks - chunks[0].free_blocks
        go.set()
        prefill, _ = await idle_reports(router)
    assert (held_blocks, len(chunks), prefill["engine"]["sends"]) == (25, 1, {"cancelled": 1})


async def test_a_whole_prompt_without_its_first_token_is_rerun(llama):
    paged = PagedModel.allocate(llama[0], name="tiny", max_tokens=64)
    async with Engine(paged.pool) as engine:
        scheduler = Scheduler(engine, paged.cache, lambda *step: paged.forward(*step).argmax())
        async with scheduler.reserve(words(32, 0), salt=b"") as generation:
            with pytest.raises(ValueError, match="no valid token"):
                paged.rerun(generation.extent)
            paged.prefill(generation.extent)
            assert [int(paged.rerun(generation.extent).argmax())] == greedy(llama[0], words(32, 0), 1)
            assert [await generation.next_token() for _ in range(2)] == greedy(llama[0], words(32, 0), 2)


def test_stop_sequences_never_show_and_only_longer_ones_hold_tokens_back():
    rng = random.Random(0)
    for _ in range(2000):
        tokens = rng.choices(range(4), k=rng.randint(1, 12))
        stops = [rng.choices(range(5), k=rng.randint(1, 4)) for _ in range(rng.randrange(4))]
        answer, shown = Answer(Request([1], len(tokens), stops)), []
        while not answer.finish:
            assert len(answer.tokens) - len(shown) < max(map(len, stops), default=1)
            shown += answer.add(tokens[len(answer.tokens)]).tokens
        assert (shown, answer.finish) == cut(tokens, stops)


@pytest.mark.parametrize("arguments", [([], 1), ([1], 0), ([1], 1, [[]])])
def test_a_request_that_makes_no_sense_is_refused(arguments):
    with pytest.raises(ValueError, match="at least"):
        Request(*arguments)


def test_the_script(llama, monkeypatch, capfd):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    template = "{% for message in messages %}{{ message.content }}|{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="|", chat_template=template)
    tokenizer.save_pretrained(llama[1])
    script = Path(__file__).parents[2] / "examples" / "serving_loop.py"
    options = ["--model", llama[1], "--fault-rate", "0.3", "--cancel-rate", "0.5", "--stop", "ab", "--check"]
    monkeypatch.setattr(sys, "argv", [str(script), *options])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    out, err = capfd.readouterr()
    assert stop.value.code == 0, err
    assert out.endswith("8 of 8 answers match a single process\n")
    assert "Traceback" not in err
