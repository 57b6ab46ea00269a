import atexit
import gc
import importlib.util
import os
import sysconfig
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Commands that the tests start come from this environment, activated or not.
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
_paths = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

if importlib.util.find_spec("flwr") is None:  # `make gpu` does without it, and these hold no GPU test
    collect_ignore = ["release", "engines/test_flower.py", "engines/test_launcher.py", "experiments/test_scale.py"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
    # One worker then waits for the engines while the others compute, and no long test is left for the end.
    items.sort(key=lambda item: (not item.get_closest_marker("engine"), item.path.name != "test_deployment.py"))
    gc.collect()
    gc.freeze()  # later collections need not walk through the imported libraries
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def _process_stays_the_tests(monkeypatch):
    """A test may run an entry point, which takes the process for its own."""
    monkeypatch.setattr("fedsketch.startup._is_ours", False)


def pytest_unconfigure():
    """Triton reports as leaks the objects that are still frozen at the end."""
    atexit.unregister(gc.freeze)
    gc.unfreeze()


def pytest_runtest_setup(item):
    """The engines run against time-outs, so the workers that compute beside them give way."""
    if hasattr(item.config, "workerinput") and not item.get_closest_marker("engine"):
        os.nice(max(0, 5 - os.nice(0)))


@pytest.fixture(autouse=True, scope="session")
def _own_state_folder(tmp_path_factory):
    """For the notes that nodes keep, also in the commands that tests start."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    # The oracles are compared to float32 accuracy.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
