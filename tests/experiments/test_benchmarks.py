"""The benchmarks' own machinery. Nothing here asserts a time."""

import csv

import pytest
import torch

from experiments import contenders, layer_speed, step_speed
from experiments.measure import peak_bytes

pytest.importorskip("opacus")


def test_peak_memory_counts_what_is_held_at_once(device):
    def step():
        kept = torch.ones(1 << 20, device=device)
        for _ in range(3):
            kept += torch.ones(1 << 20, device=device)

    assert peak_bytes(step, device) == pytest.approx(8 << 20, rel=0.01)


@pytest.mark.parametrize(("limit", "fails"), [(0.01, True), (100, False)])
def test_check_exits_non_zero_beyond_a_threshold(tmp_path, limit, fails):
    (tmp_path / "limits.toml").write_text(f"[all]\ntime_over_plain = 0\n[linear]\nmemory_over_plain = {limit}")
    flags = f"--layer linear --small --batch-size 4 --repeats 1 --forward-only --check memory --out {tmp_path}".split()
    try:
        layer_speed.main([*flags, "--thresholds", str(tmp_path / "limits.toml")])
        message = ""
    except SystemExit as stop:
        message = str(stop)
    assert message.startswith("linear: memory_over_plain") == fails
    assert (tmp_path / "layer_speed.png").is_file()


def test_the_step_benchmark_writes_a_row_for_each_contender(tmp_path):
    flags = "--architecture translation-lstm --input-size 3 --batch-size 2 --repeats 1 --compression 64 --opacus"
    step_speed.main([*flags.split(), "--out", str(tmp_path)])
    with (tmp_path / "step_speed.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["contender"] for row in rows] == ["plain", "auto 64x"]
    assert all(float(row[key]) > 0 for row in rows for key in ("forward_ms", "peak_mib", "examples_per_second"))


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
def test_opacus_and_fedsketch_are_timed_on_the_same_sum(monkeypatch):
    from opacus.optimizers import DPOptimizer

    work, sums = layer_speed._workload("conv", small=True, batch=4), []
    zero_grad = DPOptimizer.zero_grad

    def keep_sum(optimizer, set_to_none):
        sums.append(torch.cat([p.summed_grad.flatten() for p in optimizer.params]))
        zero_grad(optimizer, set_to_none)

    monkeypatch.setattr(DPOptimizer, "zero_grad", keep_sum)
    contenders.opacus(work, "hooks")()
    torch.testing.assert_close(contenders.fedsketch(work, "auto", 1)().table, sums[0])
