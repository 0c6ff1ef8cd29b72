import functools
import sys

import pytest
import torch

from lit_tidegsa.evaluate.probes.disk_table import DiskTable, mapped_bytes, write_table
from lit_tidegsa.evaluate.tables import packed


@pytest.mark.parametrize(("capacity", "dtype"), [(0, torch.float32), (1, torch.bfloat16), (7, torch.float32)])
def test_rows_and_hits_are_those_of_an_lru_cache(capacity, dtype, tmp_path):
    generator = torch.Generator().manual_seed(0)
    weight, ids = torch.randn(20, 6, generator=generator).to(dtype), torch.randint(20, (8, 3, 5), generator=generator)
    write_table(weight.__getitem__, 20, weight.device, tmp_path / "table")
    table, peer = DiskTable(tmp_path / "table", weight, 6, capacity), functools.lru_cache(capacity)(int)
    assert all(torch.equal(table(some), weight[some]) for some in ids)
    list(map(peer, ids.flatten().tolist()))
    assert (table.hits, table.misses) == peer.cache_info()[:2]
    table.close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists resident pages")
def test_only_the_pages_that_were_read_are_resident(tmp_path):
    weight = torch.ones(4096, 1024)
    write_table(weight.__getitem__, 4096, weight.device, tmp_path / "table")
    table = DiskTable(tmp_path / "table", weight, 1024, 0)
    table.drop_pages()
    table(torch.tensor([5, 2000]))
    assert 2 * 4096 <= mapped_bytes(tmp_path) < weight.nbytes / 2
    table.drop_pages()
    assert mapped_bytes(tmp_path) == 0
    table.close()


def test_logits_are_equal_and_no_file_is_left(subject_with, measure, tmp_path):
    subject = subject_with(n_layers=1)
    metrics = measure(subject, "offload", tokens=18, batch=2).metrics
    assert [value for name, value in metrics.items() if "logit_error" in name] == [0] * 5
    rates = [metrics[f"cache_{percent}/hit_rate"] for percent in (0, 5, 25)]
    assert rates[0] == 0 < rates[1] < rates[2] == 1  # The text has 22 types, and the caches 0, 12 and 64 rows.
    assert metrics["memory/resident_bytes"] == 3 * 257 * 16 * 4
    assert metrics["cache_25/resident_bytes"] == 3 * 64 * 16 * 4
    with packed(subject.model, "4bit"):
        assert measure(subject, "offload", tokens=2).metrics["cache_0/logit_error"] == 0
    assert not list((tmp_path / "cache").iterdir())
