"""What the connector accepts and refuses: versions, settings, layouts, weights and tickets."""

import sys
from dataclasses import make_dataclass
from types import SimpleNamespace as Object

import pytest
import torch
from safetensors.torch import save_file
from vllm_standins import cache_spec, rank_of, settings, spec_of, window_spec

from kvferry.engine.hosts import vllm as package
from kvferry.engine.hosts.vllm.handshake import Offered, Ticket, read_ticket, write_ticket
from kvferry.engine.hosts.vllm.layout import by_manager, by_spec, layers
from kvferry.engine.hosts.vllm.names.identity import numerics_of, weights_of
from kvferry.engine.hosts.vllm.settings import check_instance
from kvferry.engine.hosts.vllm.versions import OPT_IN, reader_for
from kvferry.transport.address import Tcp

STORE = {"store_path": "kv", "store_max_bytes": 1}
TICKET = Ticket("abc", Tcp("127.0.0.1", 5600), "0123456789abcdef")
WINDOW = {"sliding_window": 64, "extra_retained_tokens": 0}
OFFERED = Offered({}, None)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in OPT_IN, "KVFERRY_SECRET", "VLLM_NIXL_SIDE_CHANNEL_HOST":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("version", ["0.31.0", "0.36.0", "0.320.0", "dev"])
def test_another_version_is_refused_unless_the_user_opts_in(monkeypatch, version):
    assert [reader_for(it) for it in ("0.32.1+cpu", "0.34.0", "0.35.0rc1")] == [by_spec, by_spec, by_manager]
    monkeypatch.setitem(sys.modules, "vllm", Object(__version__=version))
    with pytest.raises(RuntimeError, match=f"supports vLLM 0.32 to 0.35, and this is {version}. Set {OPT_IN}=1"):
        _ = package.KVFerryConnector
    monkeypatch.setenv(OPT_IN, "1")
    assert reader_for(version) is (by_spec if version == "0.31.0" else by_manager)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"timeout": 3}, r"unknown keys \['timeout'\]. Did you mean 'timeout_s'"),
        ({"stream": "yes"}, "stream must be true or false"),
        ({"timeout_s": "3"}, "timeout_s must be"),
        ({"secret": "s" * 32}, "KVFERRY_SECRET"),
        ({"secret_file": "/no/such/file"}, "can't read secret_file"),
        ({"host": 5}, "host must be a string"),
        ({"host": "0.0.0.0", "insecure": True}, "can dial"),
        ({"host": "192.0.2.1"}, "beyond loopback"),
        ({"port": -1}, "port must be"),
        ({"faults": {"skip": 1}}, "arguments of FaultPlan"),
        ({"store_path": "kv"}, "both store_path and store_max_bytes"),
        ({**STORE, "role": "kv_producer"}, "kv_both"),
        ({**STORE, "policy": "fail"}, "recompute"),
    ],
)
def test_bad_settings_name_their_cause(extra, message):
    with pytest.raises(ValueError, match=message):
        settings(**extra)


def test_settings_from_the_environment(monkeypatch):
    assert (settings().host, settings().beyond_loopback) == ("127.0.0.1", False)
    monkeypatch.setenv("KVFERRY_SECRET", "s" * 32)
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "192.0.2.1")
    assert (settings().host, settings().beyond_loopback) == ("192.0.2.1", True)
    assert "s" * 32 not in repr(settings())


def test_each_worker_has_two_ports_of_its_own():
    assert [settings(port=5600).ports(slot) for slot in range(2)] == [(5600, 5601), (5602, 5603)]
    with pytest.raises(ValueError, match="too high"):
        settings(port=65533).ports(1)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (cache_spec("CrossAttentionSpec"), {}, "is a CrossAttentionSpec"),
        (cache_spec(kv_quant_mode=Object(name="NVFP4")), {}, "quantized as NVFP4"),
        (cache_spec(non_causal=True), {}, "attends to later tokens"),
        (cache_spec(tokens_per_state=4), {}, "is not 48 blocks"),
        (cache_spec(num_heads=8, num_head_slots=8), {}, "sets num_head_slots to 8"),
        (cache_spec(), {"backend": "ROCM_ATTN"}, "back end ROCM_ATTN"),
        (cache_spec(), {"backend": "AITER"}, "AiterFlashAttentionBackend packs it, which calls itself FLASH_ATTN"),
        (cache_spec(num_heads=2, num_kv_heads=2, num_head_slots=2), {}, "sets num_head_slots to 2"),
        (cache_spec(state_content_bytes=656), {}, "sets state_content_bytes"),
        (window_spec(64, attention_chunk_size=64), {}, "sets attention_chunk_size"),
        (cache_spec(added_later=0), {}, "sets added_later to 0"),
        (cache_spec(), {"parts": 3}, "is not 48 blocks"),
        (window_spec(64), {"backend": "CPU_ATTN", "isa": "amx"}, "can't be cut at a window"),
    ],
)
def test_a_layout_that_is_not_understood_is_refused(spec, options, message):
    with pytest.raises(ValueError, match=f"layer 'layers.0.attn': .*{message}"):
        layers.read_layers(*rank_of([spec], **options))


def managed(manager, spec=None, **params):
    """The arguments of `read_layers` in vLLM 0.35, where only a group's manager knows of a window."""
    _, config, cache_config, *rest = rank_of([spec := spec or cache_spec("AttentionSpec")])
    (group,) = cache_config.kv_cache_groups
    del group.kv_cache_spec
    group.kv_cache_specs, group.manager_cls = dict.fromkeys(group.layer_names, spec), type(manager, (), {})
    group.manager_config = Object(params=make_dataclass("Params", [(name, object, None) for name in params])(**params))
    return by_manager, config, cache_config, *rest


def test_both_descriptions_of_a_cache_have_one_fingerprint():
    full, window = managed("FullAttentionManager"), managed("SlidingWindowManager", **WINDOW)
    assert spec_of(*full).fingerprint == spec_of(*rank_of([cache_spec()])).fingerprint
    assert spec_of(*window).fingerprint == spec_of(*rank_of([window_spec(64)])).fingerprint
    assert [(group.kind, group.tokens) for group in spec_of(*window).groups] == [("window", 63)]


@pytest.mark.parametrize(
    ("manager", "fields", "params", "message"),
    [
        ("SinkFullAttentionManager", {}, {}, "under a SinkFullAttentionManager"),
        ("SlidingWindowManager", {}, {**WINDOW, "bounded_replay": True}, "sets bounded_replay to True"),
        ("FullAttentionManager", {}, {"rebuilt_by_replay": True}, "sets rebuilt_by_replay to True"),
        ("FullAttentionManager", {"cache_role": "indexer"}, {}, "sets cache_role to 'indexer'"),
    ],
)
def test_a_manager_that_is_not_understood_is_refused(manager, fields, params, message):
    with pytest.raises(ValueError, match=message):
        layers.read_layers(*managed(manager, cache_spec("AttentionSpec", **fields), **params))


@pytest.mark.parametrize(
    "change",
    [
        {"decode_context_parallel_size": 2},
        {"prefill_context_parallel_size": 2},
        {"distributed_executor_backend": "external_launcher"},
        {"scheduler_cls": "vllm.v1.core.sched.prefix_lm.PrefixLMScheduler"},
    ],
)
def test_other_kinds_of_parallelism_and_scheduling_are_refused(change):
    plain = {
        "decode_context_parallel_size": 1,
        "prefill_context_parallel_size": 1,
        "distributed_executor_backend": "mp",
    }
    plain["scheduler_cls"] = None
    check_instance(Object(parallel_config=Object(**plain), scheduler_config=Object(**plain)))
    with pytest.raises(ValueError, match="does not support"):
        check_instance(Object(parallel_config=Object(**plain | change), scheduler_config=Object(**plain | change)))


def test_the_fingerprint_covers_weights_and_packing():
    ranks = [{}, {"backend": "FLASHINFER"}, {"cache_dtype": "fp8"}, {"backend": "CPU_ATTN"}]
    ranks.append({"backend": "CPU_ATTN", "isa": "amx"})
    specs = [spec_of(*rank_of([cache_spec()], **options)) for options in ranks]
    specs.append(spec_of(*rank_of([cache_spec()]), weights="tiny@2"))
    assert len({spec.fingerprint for spec in specs}) == len(specs)


@pytest.mark.parametrize(("tp", "heads"), [(2, 2), (4, 1), (8, 1)])
def test_the_fingerprint_does_not_depend_on_sharding(tp, heads):
    sharded = spec_of(*rank_of([cache_spec(num_heads=heads, num_kv_heads=heads)], tp=tp))
    assert sharded.fingerprint == spec_of(*rank_of([cache_spec()])).fingerprint


def test_amds_fp8_has_another_fingerprint_than_nvidias():
    def fingerprints(mode):
        spec, formats = cache_spec(kv_quant_mode=Object(name=mode)), (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
        return {spec_of(*rank_of([spec], fp8=fp8)).fingerprint for fp8 in formats}

    assert (len(fingerprints("FP8_PER_TENSOR")), len(fingerprints("NONE"))) == (2, 1)


def test_a_layer_may_have_other_heads_than_the_model():
    model = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Module(), torch.nn.Module()) for _ in range(2))
    for index, ((projection, attention), heads) in enumerate(zip(model, (8, 1), strict=True)):
        projection.total_num_kv_heads, attention.layer_name = heads, f"layers.{index}.attn"

    def heads(**options):
        rank = rank_of([cache_spec(num_heads=1, num_kv_heads=1)], tp=8, total_heads=2, **options)
        return [buffer.heads for buffer in spec_of(*rank).buffers]

    assert heads(layer_heads=layers.heads_of_layers([model])) == [8, 1]
    assert heads(per_layer=[{"total_num_kv_heads": 8}, {}]) == [8, 8]  # unknown, so no rank stands in for another
    assert heads() == [2, 2]


def test_mla_has_one_head_on_any_number_of_ranks():
    latent = cache_spec("MLAAttentionSpec", num_heads=1, num_kv_heads=1, max_tp_shards=1)
    assert {buffer.heads for buffer in spec_of(*rank_of([latent], backend="FLASHMLA", tp=8)).buffers} == {1}


def model_config(model, **fields):
    known = {"model_weights": "", "revision": None, "dtype": torch.bfloat16, "quantization": None, "hf_overrides": {}}
    known |= {"hf_text_config": Object(), "quantization_config": None, "multimodal_config": None}
    return Object(model=str(model), **known | fields)


def test_weights_in_a_folder_are_named_by_their_content(tmp_path):
    tensors = {f"layer.{n}": torch.rand(4096) for n in range(8)}
    for name, changed in ("a", {}), ("copy", {}), ("tuned", {"layer.5": torch.rand(4096)}):
        (tmp_path / name).mkdir()
        save_file(tensors | changed, tmp_path / name / "model.safetensors")
    a, copy, tuned = (weights_of(model_config(tmp_path / name), "auto") for name in ("a", "copy", "tuned"))
    assert a == copy != tuned


def test_hub_weights_are_named_by_their_commit(tmp_path):
    snapshot = tmp_path / "models--org--model" / "snapshots" / ("c" * 40)
    by_name = model_config("org/model", revision=Object(resolved="c" * 40))
    assert weights_of(model_config(snapshot), "auto") == weights_of(by_name, "auto") == f"org/model@{'c' * 40}"
    for config, load_format in (model_config("org/model"), "auto"), (by_name, "dummy"):
        with pytest.raises(ValueError, match="which revision"):
            weights_of(config, load_format)


def test_flags_that_change_the_kv_are_told_apart():
    rope = Object(rope_parameters={"rope_type": "yarn"})
    changes = (
        {},
        {"dtype": torch.float16},
        {"quantization": "fp8"},
        {"quantization": "fp8", "quantization_config": Object(ignore=["layers.0"])},
        {"multimodal_config": Object(mm_processor_kwargs={"do_normalize": False})},
        {"hf_overrides": {"a": 1}},
        {"hf_text_config": rope},
    )
    assert len({numerics_of(model_config("m", **change)) for change in changes}) == len(changes)


def test_a_ticket_is_read_as_it_was_written():
    assert read_ticket(write_ticket(TICKET, OFFERED, "engine", [[1]], 5), beyond_loopback=False) == TICKET


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("remote_request_id", value) for value in (None, "", "a b", "x" * 257, ["a"])],
        *[("remote_host", value) for value in (None, "", "a/b", "user@host", ":::", "192.0.2.1", "example.invalid")],
        *[("remote_incarnation", value) for value in ("", 5, "x" * 16)],
        *[("remote_port", value) for value in (None, 0, 65536, "80", True)],
    ],
)
def test_a_bad_ticket_names_its_key(key, value):
    with pytest.raises(ValueError, match=key):
        read_ticket(write_ticket(TICKET, OFFERED, "engine", [[1]], 5) | {key: value}, beyond_loopback=False)


def test_a_guarded_instance_takes_tickets_of_other_machines():
    ticket = Ticket("abc", Tcp("2001:db8::1", 5600))
    assert read_ticket(write_ticket(ticket, OFFERED, "engine", [[1]], 5), beyond_loopback=True) == ticket
