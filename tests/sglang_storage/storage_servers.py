"""Real SGLang servers whose storage is kvferry's."""

import json
import tempfile
from pathlib import Path

from sglang_servers import PAGE_TOKENS, Server, answer_of, body_of, environment_for, until
from tier_servers import request

BACKEND = {
    "backend_name": "kvferry",
    "module_path": "kvferry.engine.hosts.sglang.storage.backend",
    "class_name": "Storage",
    "prefetch_threshold": PAGE_TOKENS,
}


def on_disk(path):
    return {"path": str(path), "max_bytes": 1 << 30}


def whole_pages(tokens):
    """What a hit can cover, since the last token is always computed."""
    return (len(tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS


class StorageServer(Server):
    """With `bugs`, a file in `switches` turns a guard off. Otherwise the tests put no code of theirs into it."""

    def __init__(self, folder, model, store, layout="page_first_direct", *, bugs=False, plugins=(), **options):
        self.model, self.switches = model, Path(tempfile.mkdtemp(dir=folder))
        environment = options.pop("environment", {})
        if bugs:
            site = Path(environment_for(self.switches, plugins)["PYTHONPATH"])
            (site / "storage_bugs.py").symlink_to(Path(__file__).parents[1] / "seam/sglang_storage/storage_bugs.py")
            with next(site.glob("*.dist-info/entry_points.txt")).open("a") as points:
                points.write("storage_bugs = storage_bugs:register\n")
            environment |= {"PYTHONPATH": str(site), "SGLANG_TEST_SWITCHES": str(self.switches)}
        (config := self.switches / "storage.json").write_text(json.dumps(BACKEND | store))
        flags = {
            "admin_api_key": "dummy",
            "enable_hierarchical_cache": True,
            "hicache_ratio": 2,
            "hicache_mem_layout": layout,
            "hicache_io_backend": "kernel" if layout == "page_first" else "direct",
            "hicache_storage_prefetch_policy": "wait_complete",
            "hicache_storage_backend": "dynamic",
            "hicache_storage_backend_extra_config": f"@{config}",
        }
        environment |= {"SGLANG_TEST_LAYOUT": layout}
        super().__init__(folder, model, plugins=plugins, environment=environment, **flags | options)

    def ask(self, tokens, model=None, **fields):
        """Whether the answer is right, and how many tokens came from storage."""
        status, text = self.call("/generate", body_of(tokens, **fields))
        right = (model or self.model).gave(tokens, answer_of(status, text))
        return right, (json.loads(text)["meta_info"].get("cached_tokens_details") or {}).get("storage") or 0

    def ask_afresh(self, tokens, model=None, **fields):
        """With only storage to draw on. A flush also waits for the saves."""
        self.flush()
        outcome = self.ask(tokens, model, **fields)
        self.flush()
        return outcome

    def admin(self, method, path, **fields):
        """The status and text."""
        headers = {"Content-Type": "application/json", "Authorization": "Bearer dummy"}
        response = request(self.port, method, path, json.dumps(fields), headers)
        return response.status, response.body.decode()

    def flush(self):
        until(lambda: self.admin("POST", "/flush_cache")[0] == 200)

    def load(self, model, **fields):
        status, text = self.admin("POST", "/update_weights_from_disk", model_path=str(model.path), **fields)
        assert status == 200, text
