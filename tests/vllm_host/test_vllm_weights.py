"""Weights that change in place: their names, and what becomes of the KV that was made before."""

import json
import time

import pytest
import torch
from safetensors.torch import save_file
from vllm_standins import ASK, Core, Request, checkpoint

from kvferry.engine.hosts.vllm.names.identity import weights_of
from kvferry.engine.hosts.vllm.names.salts import Salts
from kvferry.engine.hosts.vllm.names.watch import WeightWatch, calling


@pytest.fixture
def folder(tmp_path):
    def folder(name, tensors, **config):
        (path := tmp_path / name).mkdir()
        save_file(tensors, path / "model.safetensors")
        (path / "config.json").write_text(json.dumps({"transformers_version": name, **config}))
        return str(path)

    return folder


def watched(tp=1, folder=None):
    core = Core(tp, folder)
    name = weights_of(core.workers[0].vllm_config.model_config, "auto") if folder else "start"
    return core, WeightWatch(core, name, Salts(hashes_media=True)).name


def name_after(*updates, tp=1):
    core, name = watched(tp)
    for tensors, version in updates:
        core.call("update_weights", tensors)
        core.version = version
    return name()


def outcome(prefill, decode, seed):
    request = Request(40, prefill.prefill(Request(40, ASK, seed=seed)), seed=seed)
    before = decode.samples.copy()
    assert decode.admit(request) == 40
    decode.wait(request)
    (ended,) = (key[2] for key in decode.samples - before if key[:2] == ("transfers", "receive"))
    assert decode.holds(request, 40) == (ended == "verified")
    return ended


def test_peers_part_and_meet_again_at_another_tp_size(start, folder):
    old, new = folder("old", checkpoint(0)), folder("new", checkpoint(1))
    prefill, decode = start(folder=old), start(folder=old, tp=2)
    prefill.core.call("reload_weights", weights_path=new)
    assert outcome(prefill, decode, seed=1) == "incompatible"
    assert outcome(prefill, start(folder=new), seed=2) == "verified"
    decode.core.call("reload_weights", weights_path=new)
    decode.core.version = "1"
    assert outcome(prefill, decode, seed=3) == "verified"


def test_the_store_follows_the_weights(start, store):
    instance, first, second = start(store), Request(100), Request(100, seed=1)

    def stored():
        requests = Request(100), Request(100, seed=1)
        for request in requests:
            instance.scheduler.added(request)
        return [instance.match(request) for request in requests]

    instance.prefill(first)
    instance.wait(first)
    instance.core.call("synchronize_device")
    instance.core.reset_prefix_cache()
    instance.core.resume_scheduler()
    assert stored() == [96, 0]
    assert instance.cache.cached
    instance.core.call("update_weights", checkpoint(1))
    instance.prefill(second)
    instance.wait(second)
    assert stored() == [0, 96]
    instance.core.call("update_weights", checkpoint(0))
    assert stored() == [96, 0]


def test_a_request_that_ran_across_a_change_is_kept_from_all_others(start, store):
    instance, running, waiting = start(store), Request(100, ASK), Request(100, ASK)
    instance.admit(running)
    instance.compute(running, 50)
    instance.scheduler.added(waiting)
    instance.core.call("update_weights", checkpoint(1))
    assert instance.scheduler.match(waiting, 48) is None  # that hit is of the old weights
    assert not instance.cache.cached
    assert running.block_hashes != waiting.block_hashes == Request(100).block_hashes
    for request, shared in (running, False), (waiting, True):
        instance.allocate(request)
        instance.compute(request, 100)
        kept, params = instance.finish(request)
        assert kept == params["do_remote_prefill"] == shared


def test_an_offer_from_before_a_change_is_cancelled(start):
    prefill, offered = start({"lease_s": 30}), Request(40, ASK)
    prefill.prefill(offered)
    prefill.core.call("update_weights", checkpoint(1))
    prefill.wait(offered)
    assert prefill.samples["transfers", "send", "cancelled"] == 1


def test_a_load_that_was_verified_before_a_change_is_refused(start):
    prefill, decode, offered = start(), start(), Request(40, ASK)
    request = Request(40, prefill.prefill(offered))
    decode.admit(request)
    decode.workers[0].after_forward(decode.scheduler.take_commands({}))
    while decode.workers[0].engine.stats()["receives"] != {"verified": 1}:
        time.sleep(0.001)
    decode.core.call("update_weights", checkpoint(1))
    decode.wait(request)
    assert decode.bad_blocks == set(request.blocks[0])


def test_a_request_that_was_queued_before_a_change_is_computed(start):
    prefill, decode, offered = start(), start(), Request(40, ASK)
    decode.scheduler.added(request := Request(40, prefill.prefill(offered)))
    decode.step()
    decode.core.call("update_weights", checkpoint(1))
    decode.step()
    assert decode.schedule(request) == 0
    prefill.wait(offered)


@pytest.mark.parametrize(
    "sign",
    [
        lambda core: core.call(lambda worker: None),
        lambda core: core.call("synchronize_device"),
        lambda core: core.reset_prefix_cache(),
        lambda core: core.resume_scheduler(),
        lambda core: setattr(core, "version", "1"),
    ],
)
def test_two_values_that_trade_places_on_one_rank_are_noticed(sign):
    core, name = watched(tp=2)
    rows = core.workers[1].model.rows.data
    rows[[0, 1], 3] = rows[[1, 0], 3]
    core.call("execute_model")
    assert name() == "start"  # no step pays for a digest
    sign(core)
    assert name() != "start"


def test_weights_are_not_read_while_they_sleep():
    core, name = watched()
    core.model_executor.is_sleeping = True
    core.call("update_weights", checkpoint(1))
    assert name() == "start"
    core.model_executor.is_sleeping = False
    assert name() != "start"


def test_a_version_names_weights_at_any_tp_size_but_never_alone():
    one, two = checkpoint(1), checkpoint(2)
    assert name_after((one, "1")) == name_after((two, "0"), (one, "1"), tp=4)
    assert name_after((one, "default")) == name_after((two, "default"), (one, "default"))
    assert name_after((checkpoint(0), "1")) == "start"
    nudged = one | {"rows": one["rows"].flip(0)}  # which the samples can't show
    histories = [(one, "1")], [(two, "1")], [(nudged, "2")], [(one, "1"), (nudged, "1")], [(one, "default")]
    assert len({name_after(*history) for history in histories}) == len(histories)


@pytest.mark.parametrize(
    "parameters",
    [
        lambda run: {"weight": torch.full((8, 16), run, dtype=torch.int8)},
        lambda run: {"weight": torch.full((8, 16), float(run)).to(torch.float8_e4m3fn)},
        lambda run: {"k_scale": torch.tensor(float(run))},
        lambda run: {"bias": torch.full((3,), float(run))},
        lambda run: {"weight": torch.empty(0)},  # a kernel holds it
    ],
)
def test_two_runs_with_one_version_are_told_apart_by_any_parameter(parameters):
    def name_in(run):
        core, name = watched()
        core.call("update_weights", checkpoint(1))
        core.workers[0].model.linear = linear = torch.nn.Module()
        for key, tensor in parameters(run).items():
            linear.register_parameter(key, torch.nn.Parameter(tensor, requires_grad=False))
        core.version = "1"
        return name()

    assert name_in(1) != name_in(2)


@pytest.mark.parametrize("asleep", [False, True])
def test_a_version_does_not_pass_to_later_weights_on_an_idle_instance(asleep):
    (core, name), one = watched(), checkpoint(1)
    core.model_executor.is_sleeping = asleep
    core.call("update_weights", one)
    core.version = "1"
    core.call("update_weights", nudged := one | {"rows": one["rows"].flip(0)})
    core.model_executor.is_sleeping = False
    assert name() == name_after((nudged, "default"))


def test_a_version_outlasts_a_call_that_writes_nothing():
    core, name = watched()
    core.call("update_weights", checkpoint(1))
    core.version = "1"
    core.call(lambda worker: None)
    assert name() == name_after((checkpoint(1), "1"))


def test_a_paused_decode_instance_lets_the_prefill_instance_pause_too(start):
    prefill, decode, offered = start(), start(), Request(40, ASK)
    decode.scheduler.added(request := Request(40, prefill.prefill(offered)))
    decode.step()
    decode.core.paused = True
    assert decode.scheduler.has_commands()
    decode.step()
    prefill.wait(offered)
    decode.core.resume_scheduler()
    assert decode.schedule(request) == 0


def test_a_checkpoint_names_only_weights_that_it_decides(folder):
    old, whole = folder("old", checkpoint(0)), checkpoint(1)
    for path in folder("part", {"rows": whole["rows"]}), folder("other config", whole, rms_norm_eps=1):
        core, name = watched(folder=old)
        before = name()
        core.call("reload_weights", weights_path=path)
        core.workers[0].vllm_config.model_config.model = path
        assert name() not in (before, weights_of(core.workers[0].vllm_config.model_config, "auto"))


def test_a_change_between_a_checkpoints_samples_is_noticed(folder):
    tensors = {"rows": torch.rand(64, 64)}
    core, name = watched(folder=(path := folder("model", tensors)))
    before = name()
    tensors["rows"][20, 0] += 1
    save_file(tensors, f"{path}/model.safetensors")
    core.call("reload_weights")
    assert name() != before == watched(folder=path)[1]()


def test_weights_that_a_kernel_hides_count_as_changed_by_any_write():
    core = Core(1, None)
    core.workers[0].model.linear = torch.nn.Module()
    core.workers[0].model.linear.weight = torch.nn.Parameter(torch.empty(0))
    name = WeightWatch(core, "start", Salts(hashes_media=True)).name
    core.call("synchronize_device")
    assert name() == "start"
    core.call("update_weights", {})
    assert name() != "start"


def test_the_calling_object_is_found_by_its_class():
    class Owner:
        def start(self):
            return Core(1, None).call(lambda _: calling(Owner))[0]

    assert (owner := Owner()).start() is owner
    assert calling(Owner) is None
