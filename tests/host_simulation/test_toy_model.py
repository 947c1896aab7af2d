"""The toy model accepts exactly the rows that a request's own inputs make, and the runner reports what fails."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import seeds
from toy_model import LayerRows, Scattered, ToyRequest, WrongRow, foreign_rows

TOKENS = list(range(100, 130))
KINDS = {"full": 1, "window": 6, "chunk": 8, "compressed": 2, "opaque": 4, "state": 1}


def empty(kind="full"):
    """Blocks of 4 tokens in reverse order, with heads outside rows, and a width that is no whole number of words."""
    rows = {"compressed": 2, "opaque": 1, "state": 1}.get(kind, 4)
    view = np.zeros((8, 2, rows, 5), np.float32).transpose(0, 2, 1, 3)
    return LayerRows(3, kind, KINDS[kind], range(2, 4), view, list(range(7, -1, -1)))


def computed(kind="full", end=18, **options):
    layer = empty(kind)
    ToyRequest("first", TOKENS, **options).forward([layer], 0, end, weights="a")
    return layer


def wrong(layer, start=18, tokens=TOKENS, weights="a", **options):
    return "".join(ToyRequest("second", tokens, **options).check([layer], start, weights=weights))


@pytest.mark.parametrize("kind", KINDS)
def test_rows_do_not_depend_on_the_steps_that_made_them(kind):
    layer, request = empty(kind), ToyRequest("stepwise", TOKENS)
    for start, end in (0, 1), (1, 7), (7, 8), (8, 18):
        request.forward([layer], start, end, weights="a")
    assert layer.view.tobytes() == computed(kind).view.tobytes()
    assert not wrong(layer)


@pytest.mark.parametrize("kind", KINDS)
def test_everything_that_decides_a_row_is_checked_and_named(kind):
    layer = computed(kind, salt=b"s", media={2: "cat"})
    same = {"salt": b"s", "media": {2: "cat"}}
    assert not wrong(layer, **same)
    assert "another prefix" in wrong(layer, tokens=[0, *TOKENS[1:]], **same)
    for other in (
        wrong(layer, salt=b"t", media={2: "cat"}),
        wrong(layer, salt=b"s", media={2: "dog"}),
        wrong(layer, weights="b", **same),
        wrong(layer._replace(layer=4), **same),
        wrong(layer._replace(heads=range(2)), **same),
    ):
        assert "of layer 3, head 2, from weights 'a' with salt b's'" in other.partition("but holds")[2]


@pytest.mark.parametrize(
    ("kind", "attended"),
    [
        ("full", range(18)),
        ("window", range(13, 18)),
        ("chunk", range(16, 18)),
        ("compressed", range(9)),
        ("opaque", range(5)),
        ("state", [0]),
    ],
)
def test_a_token_attends_to_the_last_byte_of_exactly_these_rows(kind, attended):
    layer, noticed = computed(kind), []
    for row in range(8 * layer.view.shape[1]):
        index, offset = divmod(row, layer.view.shape[1])
        last = layer.view.view(np.uint8)[layer.table[index], offset, 1, -1:]
        last ^= 1
        noticed += [row] if wrong(layer) else []
        last ^= 1
    assert noticed == list(attended)


def test_media_decides_only_the_rows_from_its_position_on():
    layer = computed(media={10: "cat"})
    assert not wrong(layer, start=10, media={10: "dog"})
    assert "(10 to 10)" in wrong(layer, start=11, media={10: "dog"})


@pytest.mark.parametrize("kind", ["state", "opaque"])
def test_state_and_a_partial_opaque_block_are_right_at_one_position(kind):
    assert "but holds position 18 " in wrong(computed(kind, end=19))
    assert "but holds position 16 " in wrong(computed(kind, end=17))


def test_holes_and_unwritten_rows_are_named():
    assert "holds zeros" in wrong(computed(end=17))
    assert "holds a hole" in wrong(computed()._replace(table=[-1, 6, 5, 4, 3]))


def test_only_the_request_that_ran_across_a_weight_change_may_see_its_rows():
    layer, running = empty("window"), ToyRequest("running", TOKENS)
    running.forward([layer], 0, 8, weights="a")
    running.forward([layer], 8, 18, weights="b")
    assert not running.check([layer], 18, weights="b")
    assert "on top of other weights" in wrong(layer, weights="b")  # although "b" made the whole window
    assert wrong(layer, weights="a")
    running.restart()
    with pytest.raises(WrongRow, match="holds position 3 of layer 3, head 2, from weights 'a'"):
        running.forward([layer], 8, 9, weights="b")


def test_a_hit_that_was_admitted_before_a_weight_change_is_the_requests_own():
    layer, request = computed(), ToyRequest("admitted", TOKENS)
    request.admit(16, "a")
    assert not request.check([layer], 16, weights="b")
    assert "(16 to 17)" in request.check([layer], 18, weights="b")[0]


def test_the_model_and_the_runner_import_no_host():
    program = "import sys, seeds, toy_model; sys.exit(bool({'kvferry', 'pytest', 'torch', 'vllm'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)


def test_the_runner_counts_clean_seeds_and_prints_a_command_that_replays_a_failure(capsys):
    def play(seed, trace):
        trace(f"step of {seed}")
        if seed == 3:
            raise WrongRow("planted")
        return {"steps": 2}

    counts, (failure,) = seeds.run(play, range(5), "play.py")
    assert counts == {"seeds": 5, "steps": 8}
    assert (seeds.main(play, "play.py", ["--seeds", "0:3"]), seeds.main(play, "play.py", ["--seeds", "0:5"])) == (0, 1)
    _, script, *arguments = shlex.split(str(failure).partition("Replay it with: ")[2])
    with pytest.raises(WrongRow, match="planted"):
        seeds.main(play, script, arguments)
    assert capsys.readouterr().out.endswith("step of 3\n")


def test_rows_that_arrive_after_a_weight_change_are_the_new_weights_own():
    layer, request = empty(), ToyRequest("receiving", TOKENS)
    ToyRequest("sender", TOKENS).forward([layer], 0, 18, weights="b")
    request.forward([layer], 0, 8, weights="a")
    request.admit(18, "b")
    request.forward([layer], 18, 30, weights="b")
    assert "(18 to 22)" in wrong(layer._replace(kind="window", tokens=6), start=23, weights="b")


def test_a_draft_row_depends_on_the_next_tokens_and_is_written_again_until_they_are_known():
    layer, request = empty()._replace(lookahead=3), ToyRequest("drafting", TOKENS)
    request.known_tokens = 19
    request.forward([layer], 0, 18, weights="a")
    assert "(16 to 17)" in wrong(layer)
    request.known_tokens = 21
    request.write([layer], 18, 20, weights="a")
    assert not wrong(layer, tokens=[*TOKENS[:21], 0])
    assert "(17 to 17)" in wrong(layer, tokens=[*TOKENS[:20], 0])


def test_draft_rows_that_were_made_from_a_guess_are_accepted_for_the_same_prefix():
    layer = empty()._replace(lookahead=2)
    ToyRequest("cut short", [*TOKENS[:18], 0, 0], cuts=[18]).forward([layer], 0, 18, weights="a")
    assert not wrong(layer)
    assert "(15 to 17)" in wrong(layer, tokens=[*TOKENS[:17], 0, *TOKENS[18:]])


def test_scattered_bytes_hold_the_same_rows_as_a_view():
    memory, offsets = np.zeros(8 * 160, np.uint8), np.arange(160).reshape(20, 2, 4).T
    layer = empty()._replace(view=Scattered(memory, 160 * np.arange(8), offsets))
    ToyRequest("first", TOKENS).forward([layer], 0, 18, weights="a")
    assert not wrong(layer)
    assert memory.reshape(8, 20, 2, 4).transpose(0, 3, 2, 1).tobytes() == computed().view.tobytes()


def test_only_rows_of_other_layers_are_foreign():
    layer = computed()
    assert not foreign_rows(layer, 3, np.arange(4)).size
    assert foreign_rows(layer._replace(layer=4), 3, np.arange(4)).tolist() == [0, 1]
