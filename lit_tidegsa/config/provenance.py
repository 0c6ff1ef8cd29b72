"""The code, libraries and machine behind a run."""

import functools
import hashlib
import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

import lit_tidegsa

_PACKAGE = Path(lit_tidegsa.__file__).parent
_LIBRARIES = ("torch", "triton", "lightning", "mlflow", "optuna", "datasets", "tokenizers", "jsonargparse")


def provenance(device: torch.device, world_size: int) -> dict[str, str]:
    """Returns the MLflow tags that record a run's code, libraries and hardware."""
    tags = {"version.lit_tidegsa": lit_tidegsa.__version__, "version.python": platform.python_version()}
    for library in _LIBRARIES:
        for found in metadata.distributions(name=library):
            tags.setdefault(f"version.{library}", found.version)
    tags["version.code"] = code_digest()
    if commit := _commit():
        tags["mlflow.source.git.commit"] = commit
    if device.type == "cuda":
        tags |= {"hardware": torch.cuda.get_device_name(device), "version.cuda": str(torch.version.cuda)}
    else:
        tags["hardware"] = processor()
    return tags | {"hardware.ranks": str(world_size), "hardware.threads": str(torch.get_num_threads())}


@functools.cache
def code_digest(measuring: bool = False) -> str:
    """A digest of the source that trains a run, or that measures one.

    Unlike the commit, it sees uncommitted edits and ignores edits to the docs.
    """
    parts = ("ops", "nn", "data", *(("formats", "evaluate") if measuring else ("config", "formats", "train")))
    files = sorted(path for part in parts for path in (_PACKAGE / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def _commit() -> str | None:
    """This package's commit, if it runs from a checkout or was installed from a git URL."""
    if (_PACKAGE.parent / ".git").exists():
        try:
            done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=_PACKAGE, capture_output=True, text=True)
        except OSError:
            return None
        return done.stdout.strip() if done.returncode == 0 else None
    for found in metadata.distributions(name="lit_tidegsa"):
        return json.loads(found.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
