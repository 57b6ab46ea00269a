"""Several ranks and the examples, really started."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.on_ranks import SIZES, flat, small_model

ROOT = Path(__file__).parents[2]


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}


pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def python(*args):
    environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *map(str, args)], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def odd_share(total):
    """Of the cells where noise and example nearly cancel, about 100. The difference of two float32s ends in zeros."""
    near = total[total.abs() < 1 / 64]
    assert len(near) > 50
    return (near.view(torch.int32) & 1).float().mean()


@pytest.mark.engine
def test_on_one_two_and_four_ranks(tmp_path, subtests):
    python("-m", "tests.on_ranks", tmp_path)
    seen = {size: [torch.load(tmp_path / f"{rank}of{size}.pt") for rank in range(size)] for size in SIZES}
    alone, trainable = seen[1][0], sum(p.numel() for p in small_model().parameters() if p.requires_grad)
    for size, ranks in seen.items():
        with subtests.test("without compression or noise it is DistributedDPOptimizer", size=size):
            for ours, theirs in (pair for rank in ranks for pair in rank["beside_opacus"]):
                torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)
                assert (ours - flat(small_model().parameters())).norm() > 0.05
        with subtests.test("the ranks share a hash, and reduce one table a step", size=size):
            for weights, sent in (rank["shared_out"] for rank in ranks):
                torch.testing.assert_close(weights, alone["shared_out"][0], rtol=0, atol=1e-13)
                assert len(sent) == (3 if size > 1 else 0)
                assert all(cells <= trainable / 4 for cells in sent)
        with subtests.test("the noise is added once", size=size):
            assert len(alone["noise"]) == 6
            for case, gradient in ranks[0]["noise"].items():
                # 40,000 cells or more make 5% seven standard errors. A second rank's noise would add 100%.
                assert gradient.var() == pytest.approx((1.5 * 2 / 8) ** 2, rel=0.05), case
                assert all(torch.equal(rank["noise"][case], gradient) for rank in ranks)
        with subtests.test("the noise comes last, so low bits do not show an example", size=size):
            for case, total in ranks[0]["low_bits"].items():
                assert total.std() == pytest.approx(5, rel=0.05), case
                assert odd_share(total) > 0.25, case
                assert all(torch.equal(rank["low_bits"][case], total) for rank in ranks)
            assert odd_share(5 * torch.randn(40_000) + (torch.rand(40_000) + 1) / 64) < 0.2
        with subtests.test("make_private gives each example to one rank, and all ranks one model", size=size):
            assert sorted(example for rank in ranks for example in rank["full_batches"][1]) == [0, 0, 1, 1, 2, 2]
            for weights, _, reductions in (rank["full_batches"] for rank in ranks):
                torch.testing.assert_close(weights, alone["full_batches"][0], rtol=0, atol=1e-9)
                assert reductions == (2 if size > 1 else 0)
        with subtests.test("every rank refuses settings that differ", size=size):
            for rank in ranks:
                for refusal, words in zip(rank["disagreements"], ["max_grad_norm", "order", "order"], strict=True):
                    assert words in refusal if size > 1 else refusal is None


@pytest.mark.engine
@pytest.mark.parametrize("launcher", ["python", "torchrun", "lightning"])
def test_the_examples_learn(launcher):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = f"examples/several_devices{'_lightning' if launcher == 'lightning' else ''}.py"
    printed = python(*(torchrun if launcher == "torchrun" else []), script, "--epochs=10")
    ((ranks, accuracy, epsilon),) = re.findall(r"(\d) process\(es\): accuracy (\S+) at epsilon ([\d.]+)", printed)
    assert int(ranks) == (1 if launcher == "python" else 2)
    assert float(accuracy) > 0.7
    assert 2.99 < float(epsilon) <= 3
