"""What `kvferry replay` reads besides Mooncake's lines, and the files that it refuses."""

import gzip
import itertools
import json
import random
import tracemalloc

import pytest

from kvferry.engine.cli.main import main

BLOCK = 8


@pytest.fixture
def replay(tmp_path, capsys, monkeypatch):
    """Saves each text or list of objects as a file of one folder, and replays the folder."""
    monkeypatch.chdir(tmp_path)

    def run(*files, options="", status=0):
        (folder := tmp_path / f"traces{len(list(tmp_path.iterdir()))}").mkdir()
        (folder / "README.md").write_text("not a trace")
        for number, content in enumerate(files):
            text = "".join(json.dumps(each) + "\n" for each in content) if isinstance(content, list) else content
            (folder / f"{number}.json").write_text(text)
        seen = main(["replay", folder.name, "--json", "--ranks", "1", *options.split()])
        out, err = capsys.readouterr()
        assert seen == status, err
        return err if status else json.loads(out)

    return run


def reusable(prompts, block=BLOCK):
    """The oracle: the whole blocks that a prompt has in common with an earlier one, short of its last token."""
    total = 0
    for number, prompt in enumerate(prompts):
        pairs = (zip(prompt[:-1], earlier, strict=False) for earlier in prompts[:number])
        common = [len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], each))) for each in pairs]
        total += max(common, default=0) // block * block
    return total


def turn(t, blocks):
    return {"t": t, "type": "s", "in": len(blocks) * BLOCK + 3, "out": 5, "hash_ids": blocks}


def conversation(scope="local"):
    helper = {"t": 5, "type": "subagent", "requests": [turn(0, [1, 7]), turn(20, [1, 7, 8])]}
    requests = [turn(0, [1, 2]), helper, turn(10, [1, 2, 3, 4])]
    return {"id": "c", "block_size": BLOCK, "hash_id_scope": scope, "requests": requests}


@pytest.mark.parametrize(("scope", "one", "two"), [(None, 4, 8), ("local", 5, 10), ("global", 5, 16)])
def test_ids_are_shared_as_far_as_their_scope(replay, scope, one, two):
    alone = replay([conversation(scope)])
    assert (alone["requests"], alone["block_tokens"], alone["reused_tokens"]) == (4, BLOCK, one * BLOCK)
    for files in [[conversation(scope)] * 2], [json.dumps(conversation(scope), indent=2), [conversation(scope)]]:
        both = replay(*files, options="--fault-rate 20%")
        assert (both["requests"], both["reused_tokens"], both["wrong_blocks_reused"]) == (8, two * BLOCK, 0)


def test_a_sub_agents_requests_take_their_places_in_time(replay):
    lengths = [replay([conversation()], options=f"--limit {limit}")["prompt_tokens"] for limit in (1, 2, 3, 4)]
    assert lengths == list(itertools.accumulate(blocks * BLOCK + 3 for blocks in (2, 2, 4, 3)))


def test_a_conversation_may_be_longer_than_a_request(replay):
    assert replay([conversation() | {"notes": "x" * (17 << 20)}])["requests"] == 4


def test_token_ids_need_no_tokenizer_and_share_within_a_model_and_salt(replay):
    rng, prompts = random.Random(0), [[1]]
    for _ in range(30):
        earlier = rng.choice(prompts)
        prompts.append(earlier[: rng.randint(len(earlier) // 2, len(earlier))] + rng.choices(range(3), k=20))
    lines = [{"prompt": prompts[:2]}, *({"custom_id": "a", "body": {"prompt": each}} for each in prompts[2:])]
    assert replay(lines, options=f"--block-tokens {BLOCK}")["reused_tokens"] == reusable(prompts) > 0
    same = {"prompt": list(range(33))}
    lines = [same, same | {"model": "b"}, same | {"cache_salt": "c"}, {"request": json.dumps(same)}]
    assert replay(lines)["reused_tokens"] == 32


TEMPLATE = (
    "{% for tool in tools or [] %}tool {{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }} "
    "{% for call in m.tool_calls %}call {{ call.function.arguments.city }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
WORDS = "? tool weather system user assistant call a b c d e f g h".split()  # noqa: SIM905


@pytest.fixture
def tokenizer(tmp_path):
    """A word is a token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name, template in ("chat", TEMPLATE), ("base", None):
        PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path / name)


def test_chats_are_cut_into_blocks_as_their_template_renders_them(replay, tokenizer):
    system = {"role": "system", "content": "a b c d e f g h"}
    question = {"role": "user", "content": [{"type": "text", "text": "c c"}, {"type": "text", "text": "d"}]}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"city": "e"}'}}]}
    tools = [{"type": "function", "function": {"name": "weather"}}]
    lines = {
        "system a b c d e f g h user c c d assistant": {"messages": [system, question]},
        "tool weather system a b c d e f g h assistant": {"messages": [system], "tools": tools},
        "system a b c d e f g h user c c d assistant call e assistant": {"messages": [system, question, call]},
        "system a b c d ?": {"prompt": "system a b c d \ud800"},
    }
    result = replay(list(lines.values()), options="--tokenizer chat --block-tokens 2")
    prompts = [text.split() for text in lines]
    assert (result["prompt_tokens"], result["reused_tokens"]) == (sum(map(len, prompts)), reusable(prompts, 2))
    assert "has no chat template" in replay(list(lines.values()), options="--tokenizer base", status=2)
    assert "must be a list of objects" in replay([{"messages": "hello"}], options="--tokenizer chat", status=2)


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        ([{"prompt": "hello"}], "", "line 1: this request holds text: give --tokenizer"),
        ([{"prompt": "hello"}], "--tokenizer ./absent", "can't load --tokenizer ./absent"),
        ([{"prompt": []}], "", "has no tokens"),
        ([{"prompt": 5}], "", "must be text, token ids"),
        ([{"model_type": "llama"}], "", "not a trace"),
        (json.dumps([{"prompt": [1]}], indent=1), "", "convert it with `jq"),
        ([conversation()], "--block-tokens 16", "leave out --block-tokens"),
        ([conversation() | {"block_size": 10**12}], "", "`block_size` must be"),
        ([conversation() | {"block_size": 4}], "", "requests[0]: 19 tokens need 5 `hash_ids`"),
        ([conversation("shared")], "", "`hash_id_scope` must be"),
        ([{"requests": [{"type": "subagent", "requests": [{}]}]}], "", "requests[0].requests[0]: `in` is missing"),
        ([conversation(), {"input_length": 1, "hash_ids": [1]}], "", "line 2: its blocks have 512 tokens"),
        ([{"input_length": 1 << 30, "hash_ids": [0] * 1024}], "--block-tokens 1m", "at most 16,777,216 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_is_explained(replay, lines, options, cause):
    assert cause in replay(lines, options=options, status=2)


@pytest.mark.parametrize(
    ("head", "filler"), [(b"", b"\0"), (b'{"weights": [', b"1,"), (b"{\n", b'"a": 1,\n'), (b"", b"\n")]
)
def test_a_huge_file_that_is_no_trace_is_refused_in_bounded_memory(head, filler, tmp_path, capsys):
    (path := tmp_path / "huge.gz").write_bytes(gzip.compress(head) + gzip.compress(filler * (1 << 20)) * 4096)
    main(["replay", str(tmp_path / "absent")])  # so that the command's imports are not counted
    tracemalloc.start()
    try:
        assert main(["replay", str(path)]) == 2
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert "not a trace" in capsys.readouterr().err
