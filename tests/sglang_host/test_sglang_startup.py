"""kvferry is never silently off, does nothing unless it is asked for, and refuses what it does not understand."""

import os
import subprocess
from types import SimpleNamespace

import pytest
from sglang_models import Model
from sglang_servers import environment_for

from kvferry.engine.hosts.common.settings import EngineSettings
from kvferry.engine.hosts.sglang.support import check_release, check_transfers

DEFAULTS = {"device": "cuda", "disaggregation_mode": "prefill", "load_balance_method": "follow_bootstrap_room"}


class Arguments(SimpleNamespace):
    def __getattr__(self, name):
        return DEFAULTS.get(name)


def test_an_untested_release_is_refused(monkeypatch):
    check_release("1.0.1+cu130")
    for version in "1.0.2", "1.0.1.post1", "0.5.9":
        with pytest.raises(RuntimeError, match=f"this is {version}. Set KVFERRY_ALLOW_UNTESTED_SGLANG=1"):
            check_release(version)
    monkeypatch.setenv("KVFERRY_ALLOW_UNTESTED_SGLANG", "1")
    check_release("1.0.2")


def test_all_unsupported_features_are_named_at_once():
    check_transfers(Arguments(pp_size=1, enable_lora=False), replicas=2)
    arguments = Arguments(pp_size=2, speculative_algorithm="EAGLE", device="npu", load_balance_method="round_robin")
    with pytest.raises(ValueError, match=r"--pp-size.*--speculative-algorithm.*'npu'.*--load-balance-method"):
        check_transfers(arguments, replicas=2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"transprot": "tcp"}, r"KVFERRY_SETTINGS has unknown keys \['transprot'\]. Did you mean 'transport'"),
        ({"secret": "hunter2"}, "set KVFERRY_SECRET or secret_file"),
        ({"host": "192.0.2.1"}, "beyond loopback"),
        ({"host": "0.0.0.0", "insecure": True}, "that decode instances can dial"),
        ({"weights": ""}, "weights must be a string"),
        ({"timeout_s": "long"}, "timeout_s"),
    ],
)
def test_wrong_settings_are_refused(given, message, monkeypatch):
    monkeypatch.delenv("KVFERRY_SECRET", raising=False)
    with pytest.raises(ValueError, match=message):
        EngineSettings.read(given, "KVFERRY_SETTINGS", lambda _: "127.0.0.1")


@pytest.mark.sglang
@pytest.mark.timeout(1200)
class TestRealServers:
    def test_the_plugin_loads_nothing_until_it_is_asked_for(self, folder):
        script = """if True:
            import sys, sglang
            from sglang.srt.plugins import load_plugins
            load_plugins()
            from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
            print(get_kv_class(TransferBackend("fake"), KVClassType.SENDER).__name__)
            print(*sorted(name for name in sys.modules if name.startswith("kvferry.engine.")))
            sglang.__version__ = "1.1.0"
            TransferBackend("kvferry")
        """
        command, environment = [os.environ["SGLANG_PYTHON"], "-c", script], environment_for(folder, ["kvferry"])
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        loaded = "kvferry.engine.hosts kvferry.engine.hosts.sglang kvferry.engine.hosts.sglang.plugin"
        assert result.stdout.splitlines()[-2:] == ["FakeKVSender", loaded]
        assert "kvferry supports SGLang 1.0.1, and this is 1.1.0" in result.stderr

    @pytest.mark.parametrize(
        ("role", "options", "message"),
        [
            ("decode", {"environment": {"SGLANG_PLUGINS": "others"}}, "invalid choice: 'kvferry'"),
            (None, {"disaggregation_transfer_backend": "kvferry"}, "needs --disaggregation-mode"),
            ("decode", {"enable_pd_role_switch": True}, "kvferry does not support switching roles"),
            ("prefill", {"settings": {"transprot": "tcp"}}, "KVFERRY_SETTINGS has unknown keys"),
            ("decode", {"load_format": "dummy"}, "can't tell which revision of the weights"),
            (
                "decode",
                {"disaggregation_decode_enable_radix_cache": True, "page_size": 1},
                "--page-size is from 2 to 31",
            ),
        ],
        ids=["no plugin", "no role", "feature", "setting", "weights", "pool"],
    )
    def test_a_server_that_can_t_verify_does_not_start(self, launch, folder, role, options, message):
        assert message in launch(Model.tiny("window", folder), role, **options).refusal()
