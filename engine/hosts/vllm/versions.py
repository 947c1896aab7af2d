"""The vLLM releases that the connector has been run against."""

import os

SUPPORTED = ("0.32",)
OPT_IN = "KVFERRY_ALLOW_UNTESTED_VLLM"


def require_supported(version: str) -> None:
    """Digests prove that bytes arrived, not that another release lays them out or caches them in the same way."""
    if ".".join(version.split(".")[:2]) not in SUPPORTED and os.environ.get(OPT_IN) != "1":
        releases = ", ".join(f"{release}.x" for release in SUPPORTED)
        raise RuntimeError(f"kvferry supports vLLM {releases}, and this is {version}. Set {OPT_IN}=1 to try it anyway.")
