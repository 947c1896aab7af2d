"""The alert rules and the dashboard are valid, and name only series, labels and runbook sections that exist."""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
from oracle import Truth
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from support import SPEC, ferry, open_side, prompt

from kvferry.engine import Metrics
from kvferry.engine.hosts.common.metrics import Meter, Series

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "examples" / "monitoring"
RULES, RUNBOOK = (FOLDER / "alerts.yml").read_text(), (ROOT / "docs" / "runbook.md").read_text()
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on the PATH")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_promtool
def test_the_rules_are_valid_and_fire_when_they_should():
    promtool("check", "rules", FOLDER / "alerts.yml")
    promtool("test", "rules", FOLDER / "alerts.test.yml")


@needs_promtool
def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (path := tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", path)


async def published():
    """The labels and values of each series, after a receive and a fetch."""
    registry, seen = CollectorRegistry(), defaultdict(set)
    classes = {kind.__name__.lower(): partial(kind, registry=registry) for kind in (Counter, Gauge, Histogram)}
    async with open_side(listen="tcp://127.0.0.1:0") as prefill, open_side() as decode:
        [engine] = decode.engines
        Metrics(registry).watch(engine)
        meter = Meter(engine, leads=True)
        await ferry(prefill, decode)
        await engine.fetch("f", decode.extents(prompt(32))[0], sources=[prefill.address])
        samples = meter.take()
        for host in "vllm", "sglang":
            (series := Series(host, ["engine"], classes)).start([0])
            series.record([0], samples)
        for sample in (sample for family in registry.collect() for sample in family.samples):
            seen[sample.name].update(sample.labels.items())
    return seen


async def test_every_series_and_label_value_that_they_name_exists():
    seen = await published()
    named = re.findall(r"((?:vllm:|sglang:)?kvferry_\w+)(?:\{(.*?)\})?", "\n".join([RULES, RUNBOOK, *QUERIES]))
    assert {name.partition("kvferry")[0] for name, _ in named} == {"", "vllm:", "sglang:"}
    for name, selector in named:
        assert name in seen
        for label, values in re.findall(r'(\w+)=~?"(.*?)"', selector):
            if label not in ("instance", "transport"):
                assert {(label, value) for value in values.split("|")} <= seen[name], name


async def test_two_engines_of_one_server_add_up_their_pending_transfers():
    registry = CollectorRegistry()
    classes = {kind.__name__.lower(): partial(kind, registry=registry) for kind in (Counter, Gauge, Histogram)}
    series = Series("sglang", ["rank"], classes)

    def pending_after(meter):
        meter.changed()
        series.record([0], meter.take(), meter)
        return registry.get_sample_value("sglang:kvferry_transfers_pending", {"rank": "0"})

    async with open_side() as first, open_side() as second:
        meters = [Meter(side.engines[0], leads=True) for side in (first, second)]
        first.send("a", first.extents(prompt(32), Truth(SPEC, 32)))
        [offer] = second.send("b", second.extents(prompt(32), Truth(SPEC, 32)))
        assert [pending_after(meter) for meter in meters] == [1, 2]
        offer.cancel()
        await offer
        assert pending_after(meters[1]) == 1


def test_every_alert_is_tested_and_documented_and_leads_to_the_runbook():
    alerts, sections = re.findall(r"alert: (\w+)", RULES), re.findall(r"runbook: docs/runbook.md#(.*)", RULES)
    assert len(alerts) == len(sections) > 0
    assert set(sections) <= {heading.lower().replace(" ", "-") for heading in re.findall(r"(?m)^## (.*)", RUNBOOK)}
    for page in FOLDER / "alerts.test.yml", ROOT / "docs" / "operations.md":
        assert set(re.findall(r"Kvferry[A-Z]\w+", page.read_text())) == set(alerts)
