"""Small whole runs on a GPU, against the same on the CPU. Without one, `test_pretend.py` runs them."""

import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch
from fedsketch.cli import main
from fedsketch.clipping.strict.clipper import StrictClipper
from fedsketch.kernels import RotatedHash, checked, on_gpu, sketch
from fedsketch.privacy.randomness import Source, add_noise
from tests import small_runs
from tests.clinics import write_table

pytestmark = pytest.mark.gpu
NOISY = {"noise_multiplier": 1.0, "repeatable_noise": True, "rounds": 2, "compression": 4, "clip_norm": 1.0}
MADE_PRIVATE = {"max_grad_norm": 1.0, "noise_multiplier": 1.0, "compression": 4, "epochs": 1, "target_delta": 1e-5}
SETS = (on_gpu.sketch, on_gpu.noise, on_gpu.clipper)


@pytest.fixture(autouse=True)
def _no_kernel_is_replaced():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fedsketch doctor")
        yield


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "aimed", "compression": 2},
        {"hash_rounds": 2, "rounds": 3, "bits": 8},
        {"noise": "shared"},
        {"noise": "worker", "method": "sketched-sgd"},
        {"method": "fetchsgd"},
        {"unit": "client", "local_steps": 2, "batch_size": None, "optimizer": "adam"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_run_gives_the_cpus_weights(tmp_path, settings):
    expected, _ = small_runs.trained(tmp_path / "cpu", **NOISY | settings)
    found, summary = small_runs.trained(tmp_path / "cuda", **NOISY | settings, device="cuda")
    assert summary["kernels"] == "cuda"
    assert_close(found, expected)


def test_a_run_on_tables_with_its_stages_gives_the_cpus_weights(tmp_path):
    for site in range(2):
        write_table(tmp_path / "sites" / f"{site}.csv", site)
    flags = ["run", "--task=csv", "--label=ill", f"--data-dir={tmp_path / 'sites'}", "--rounds=2", "--repeatable-noise"]
    for device in ("cpu", "cuda"):
        assert (
            main([*flags, "--classes=no,yes", "--examples=800", f"--device={device}", f"--out={tmp_path / device}"])
            == 0
        )
    assert_close(*(load_file(tmp_path / device / "model.safetensors") for device in ("cuda", "cpu")))


class EveryKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.windows = nn.Embedding(40, 12), nn.Conv1d(12, 16, 3)
        self.norm, self.last = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return self.last(self.norm(self.windows(self.words(x).mT).mT)).mean(1)


def sentences(seed):
    x = torch.randint(40, (8, 24), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, 0] % 16)


def losses(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


def test_make_private_takes_the_cpus_step(monkeypatch):
    pytest.importorskip("opacus")
    from fedsketch.distributed import make_private

    def stepped(device):
        torch.manual_seed(0)
        model = EveryKernel().to(device)
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.5), torch.utils.data.DataLoader(sentences(0), 8)
        private = make_private(module=model, optimizer=optimizer, data_loader=loader, loss_fn=losses, **MADE_PRIVATE)
        for batch in private.data_loader:
            private.backward(batch)
            optimizer.step()
        return small_runs.flat(model)

    monkeypatch.setattr(Source, "key", lambda _: bytes(32))
    monkeypatch.setattr("secrets.randbits", lambda _: 0)  # the hashes
    assert_close(stepped("cuda"), stepped("cpu"))


def trained_with_every_kernel(out, device):
    torch.manual_seed(0)
    model, settings = EveryKernel(), NOISY | {"batch_size": 16, "device": device}
    fedsketch.train(model, [sentences(0), sentences(1)], small_runs.LOSS, quiet=True, out=out, **settings)
    return small_runs.flat(model)


@pytest.fixture
def plant(monkeypatch):
    """Breaks a kernel, in a process that has checked nothing yet. Returns the calls that it gets."""
    monkeypatch.setattr(checked, "_warned", set())
    for kernels in SETS:
        monkeypatch.setattr(kernels, "_faults", {})

    def planted(kernels, name, broken):
        real, calls = getattr(kernels.kernels, name), []
        monkeypatch.setattr(kernels.kernels, name, lambda *args: (calls.append(args), broken(real, *args))[1])
        return calls

    return planted


def fails_to_build(real, *args):
    raise OSError(f"no compiler at {sys.prefix}/bin/cc")


@pytest.mark.parametrize(
    ("kernels", "name", "broken"),
    [
        (on_gpu.sketch, "fold", lambda real, x, hash: real(x, hash).roll(1, 1)),
        (on_gpu.noise, "add", lambda real, out, table, deviation, *rest: real(out, table, 0.999 * deviation, *rest)),
        (on_gpu.clipper, "add_scaled", fails_to_build),
    ],
    ids=["wrong", "too-little-noise", "unbuilt"],
)
def test_a_run_with_a_broken_kernel_warns_once_and_gives_the_references_result(tmp_path, plant, kernels, name, broken):
    expected, calls = trained_with_every_kernel(tmp_path / "cpu", "cpu"), plant(kernels, name, broken)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = trained_with_every_kernel(tmp_path / "cuda", "cuda")
    (warning,) = (str(each.message) for each in caught if "fedsketch doctor" in str(each.message))
    assert kernels.library in warning and name in warning
    assert len(calls) == len([variant for variant in kernels._faults if variant.kernel == name]) > 0  # the checks alone
    assert_close(found, expected)


def test_a_strict_clipper_meets_a_broken_kernel_before_any_real_row(plant):
    model, batch = EveryKernel(), sentences(0).tensors
    expected = StrictClipper(model, losses, 1.0, 4, 4)(batch).table
    calls = plant(on_gpu.clipper, "window_products", fails_to_build)
    clipper, batch = StrictClipper(model.cuda(), losses, 1.0, 4, 4), [x.cuda() for x in batch]
    with pytest.warns(UserWarning, match="window_products fails"):
        assert clipper.shape_for(batch).width == 4
    before = len(calls), [set(kernels._faults) for kernels in SETS]
    assert_close(clipper(batch).table, expected)
    assert (len(calls), [set(kernels._faults) for kernels in SETS]) == before


def test_the_doctor_lists_every_kernel_and_the_broken_one(plant, capsys, monkeypatch):
    monkeypatch.setattr("fedsketch.commands.doctor._SCALE", {"cuda": 1})
    plant(on_gpu.clipper, "add_scaled", fails_to_build)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    verdicts = {row[0]: row[2] for row in map(str.split, report.splitlines()) if row[1:2] in (["CuPy"], ["Triton"])}
    assert verdicts.pop("add_scaled") == "REPLACED"
    assert list(verdicts.values()) == ["agrees"] * (sum(len(kernels.cases) for kernels in SETS) - 1)
    assert "no compiler at <path>" in report and sys.prefix not in report


def test_noise_is_refused_in_a_graph_and_a_checked_kernel_is_not(monkeypatch):
    x, hash = torch.ones(100, device="cuda"), RotatedHash(100, 10, 1, 0)
    expected = sketch(x, hash)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert torch.equal(sketch(x, hash), expected)
    with pytest.raises(fedsketch.FedsketchError, match="every replay"):
        add_noise(x, 1, Source())
