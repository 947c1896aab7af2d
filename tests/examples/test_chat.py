"""chat.py as two real processes. It gives a single process's answers, whoever hangs up or dies."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import tokenizers
import transformers
from serving_rig import VOCAB, greedy, save_model
from support import until

SCRIPT = Path(__file__).parents[2] / "examples" / "chat.py"
WORDS = [f"word-{number}.".rjust(20, "-") for number in range(VOCAB)]  # so an answer has at most 20 tokens
END = 0


def save_tokenizer(folder):
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, WORDS[1]))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"-+word-\d+\."), "removed", invert=True)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_word, eos_token=WORDS[END], chat_template=template
    )
    tokenizer.save_pretrained(folder)


def line(tokens):
    return "".join(WORDS[token] for token in tokens).encode() + b"\n"


async def converse(model, folder, questions):
    reader, writer = await asyncio.open_unix_connection(folder / "decode.sock")
    with closing(writer):
        tokens = []
        for question in questions:
            writer.write(line(question))
            answer = [*greedy(model, tokens + question, 20), END]
            tokens += question + (answer := answer[: answer.index(END)])
            assert await reader.readline() == line(answer)


async def hang_up(folder, question, *, after_bytes):
    reader, writer = await asyncio.open_unix_connection(folder / "decode.sock")
    with closing(writer):
        writer.write(line(question))
        await reader.readexactly(after_bytes)


def test_it_is_short():
    assert len(SCRIPT.read_text().splitlines()) <= 50


async def test_chats_with_clients_that_hang_up_and_a_prefill_process_that_dies(tmp_path, monkeypatch):
    model = save_model("llama", tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with ExitStack() as stack:
        processes, log = {}, stack.enter_context((tmp_path / "log").open("w"))
        for role in "prefill", "decode":
            command = [sys.executable, SCRIPT, role, "model"]
            processes[role] = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=log))
            stack.callback(processes[role].kill)
        await until(lambda: len(list(tmp_path.glob("*.sock"))) == 2, 200)

        # Together these need more than the pool's 8,192 tokens, so blocks that a hang-up kept would stop the rest.
        await asyncio.gather(
            *(hang_up(tmp_path, [n] * 1500, after_bytes=n % 2 * 20) for n in range(1, 8)),
            *(converse(model, tmp_path, [list(range(n, 50)), [n, 7, 9]]) for n in (1, 2)),
        )
        await converse(model, tmp_path, [[3, 4, 5]])
        assert "peer_lost" not in (tmp_path / "log").read_text()

        # Passes one request on to prefill, which then dies before it has served the offer.
        async def kill_after_offer(reader, writer):
            with closing(writer):
                replies, requests = await asyncio.open_unix_connection(tmp_path / "moved")
                with closing(requests):
                    requests.write(await reader.readline())
                    offer = await replies.readline()
                processes["prefill"].send_signal(signal.SIGSTOP)
                writer.write(offer)
                await reader.read()  # decode hangs up as it starts its receive
                await asyncio.sleep(0.2)
                processes["prefill"].kill()

        (tmp_path / "prefill.sock").rename(tmp_path / "moved")
        async with await asyncio.start_unix_server(kill_after_offer, tmp_path / "prefill.sock"):
            await converse(model, tmp_path, [list(range(100, 200))])
        await converse(model, tmp_path, [list(range(60, 90)), [5]])  # now nobody listens
    text = (tmp_path / "log").read_text()
    assert "peer_lost" in text
    assert "Traceback" not in text
