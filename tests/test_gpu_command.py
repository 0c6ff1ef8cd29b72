"""`python -m benchmarks.gpu` must work the first time, on a host that has only torch, triton and pytest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu
from lit_tidegsa.nn.config import ArchConfig

ROOT = Path(__file__).parents[1]
ABSENT = "datasets einops fla hypothesis lightning lm_eval matplotlib mlflow numpy optuna psutil pyarrow rich"
ABSENT += " huggingface_hub jsonargparse safetensors scipy tokenizers transformers yaml"


def test_a_dry_run_on_a_bare_host(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    for text in ("tests/ops/test_rules.py", "against FLA: NOT MEASURED", "Back end: torch", "target >= 0.958x"):
        assert text in done.stdout


def test_a_part_that_fails_fails_the_command_and_the_others_still_run(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "steps", None)
    assert gpu.main(["--dry-run", "--only", "protocol", "operator"]) == 1
    out = capsys.readouterr().out
    assert "FAILED: protocol\n" in out and "Two-stage operator at [2, 32, 2, 8]" in out


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert "--dry-run" in capsys.readouterr().err


def test_its_model_is_the_shipped_one():
    import yaml

    shipped = yaml.safe_load((ROOT / "configs/gsa2/1.3b-hybrid.yaml").read_text())["model"]["arch"]
    assert ArchConfig.from_dict(gpu.PAPER.arch) == ArchConfig.from_dict(shipped)
