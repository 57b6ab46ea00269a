import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fedsketch.settings import choices

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fedsketch"
# From the ground up. A room imports from itself and from lower floors, and not from another on its own floor.
FLOORS = [
    ["errors", "startup"],
    ["kernels", "settings"],
    ["sketch"],
    ["clipping"],
    ["privacy"],
    ["problem"],
    ["methods", "optim", "queries"],
    ["federation"],
    ["distributed", "sketchedsgd"],
    ["reports", "tasks"],
    ["config", "prediction"],
    ["engines"],
    ["commands", "training"],
    ["cli"],
    ["client", "__main__", "__init__"],
]
FLOOR_OF = {room: floor for floor, rooms in enumerate(FLOORS) for room in rooms}
PUBLIC = {
    "fedsketch": [
        "Clipper",
        "FedsketchError",
        "Task",
        "load",
        "load_task",
        "register_rule",
        "replace_batch_norm",
        "train",
    ],
    "fedsketch.sketch": ["CSVec", "TopHCS"],
    "fedsketch.methods": ["Method", "WorkerMethod"],
    "fedsketch.optim": ["Adam", "Optimizer", "Yogi"],
    "fedsketch.sketchedsgd": ["SketchedModel", "SketchedSGD", "SketchedSum"],
    "fedsketch.distributed": ["PrivateTrainer", "SketchedDPOptimizer", "make_private"],
    "fedsketch.engines.flower": ["SketchStrategy", "respond", "respond_with", "serve"],
}
PUBLIC_NAMES = [f"{module}.{name}" for module, names in PUBLIC.items() for name in names]
USERS = ["server", "clients", "examples"]
OUTSIDE = [*USERS, "experiments", "tests"]
# These are built from the settings, and ask their parts what to do. Only the files that define the rules know names.
PARTS = ["privacy", "queries", "methods", "optim", "federation", "problem", "reports"]
PARTS += ["engines/driver.py", "engines/health.py", "engines/node.py"]
RULES = ["privacy/rules.py", "privacy/plan.py", "privacy/ledger.py"]
NAMES = {name for setting in ("method", "optimizer", "noise", "unit") for name in choices(setting)}


def used_by(source):
    """The dotted names that the source imports, by statement or by string, or reaches through `fedsketch.`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would go unchecked"
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            names.update(re.findall(r"^fedsketch\.[\w.]+", ast.unparse(node)))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names.update(re.findall(r"^f?['\"]([\w.]+)", ast.unparse(node.args[0])))  # an f-string's fixed start
    return names


def out_of_order(room, source):
    def allowed(name):
        top, used = (*name.split("."), "__init__")[:2]
        if top != "fedsketch":
            return top not in OUTSIDE
        return used in (room, "__version__") or FLOOR_OF.get(used, len(FLOORS)) < FLOOR_OF[room]

    return {name for name in used_by(source) if not allowed(name)}


def not_public(source):
    ours = {name for name in used_by(source) if name.split(".")[0] in ("fedsketch", *OUTSIDE)}
    return {name for name in ours - set(PUBLIC) if not any(f"{name}.".startswith(f"{x}.") for x in PUBLIC_NAMES)}


def settings_read(source):
    """Imports of the settings, and reads of an attribute of that name. An outline's are plain values, to be shown."""
    imported = {name for name in used_by(source) if f"{name}.".startswith("fedsketch.settings.")}
    attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    read = {ast.unparse(node) for node in attributes if node.attr == "settings"}
    return imported | {text for text in read if not text.endswith("outline.settings")}


def names_compared(source):
    """Comparisons and cases that hold the name of a method, an optimizer, a noise mode or a unit."""
    tree = ast.parse(source)
    constants = {ast.unparse(x.targets[0]): x.value for x in tree.body if isinstance(x, ast.Assign)}

    def holds_a_name(node):
        node = constants.get(node.id, node) if isinstance(node, ast.Name) else node
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(holds_a_name, node.elts))
        return isinstance(node, ast.Constant) and node.value in NAMES

    def operands(node):
        if isinstance(node, ast.Compare) and ast.unparse(node.left) != "trust":  # a ledger may trust the "server"
            return [node.left, *node.comparators]
        return [node.value] if isinstance(node, ast.MatchValue) else []

    return {ast.unparse(node) for node in ast.walk(tree) if any(map(holds_a_name, operands(node)))}


@pytest.mark.parametrize("part", PARTS)
def test_a_part_reads_no_setting_and_branches_on_no_name(part):
    paths = [PACKAGE / part] if part.endswith(".py") else list((PACKAGE / part).rglob("*.py"))
    assert paths
    for path in paths:
        assert not settings_read(path.read_text()), path
        assert path.relative_to(PACKAGE).as_posix() in RULES or not names_compared(path.read_text()), path


@pytest.mark.parametrize(
    ("finder", "source"),
    [
        (settings_read, "from fedsketch.settings import Settings"),
        (settings_read, "from fedsketch import settings"),
        (settings_read, "import fedsketch.settings"),
        (settings_read, "job.settings.lr"),
        (settings_read, "asked = self._job.settings"),
        (names_compared, "plan.noise == 'server'"),
        (names_compared, "'client' != plan.unit"),
        (names_compared, "outline.settings['method'] in ('fresh', 'fedavg')"),
        (names_compared, "_OWN = {'worker'}\nplan.noise not in _OWN"),
        (names_compared, "match name:\n    case 'adam' | 'other': pass"),
    ],
)
def test_a_setting_or_a_name_in_a_part_is_found(finder, source):
    assert finder(source)


def test_a_room_imports_only_from_those_below_it():
    rooms = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert set(rooms.values()) == set(FLOOR_OF)
    for path, room in rooms.items():
        assert not out_of_order(room, path.read_text()), path


@pytest.mark.parametrize(
    "source",
    [
        "from fedsketch.engines.local import run",
        "from fedsketch import cli",
        "from fedsketch import Clipper",
        "import fedsketch.training",
        "import fedsketch",
        "def late():\n    import fedsketch.reports.folder",
        "importlib.import_module('fedsketch.engines')",
        "import_module(f'fedsketch.commands.{name}')",
        "import_module(f'fedsketch.{name}')",
        "from experiments import common",
    ],
)
def test_an_import_out_of_order_is_found(source):
    assert out_of_order("tasks", source)


def test_the_app_the_examples_and_the_docs_use_only_public_names():
    for folder in USERS:
        sources = [path.read_text() for path in (ROOT / folder).rglob("*.py")]
        assert sources and not not_public("\n".join(sources)), folder
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        assert not not_public("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))), page
    for source in ("from fedsketch.tasks import models", "import fedsketch\nfedsketch.training.train", "import tests"):
        assert not_public(source)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these_and_no_others(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name]
    assert all(callable(getattr(module, each)) for each in PUBLIC[name])


def test_every_other_package_says_that_it_is_private():
    for path in PACKAGE.rglob("__init__.py"):
        public = ".".join(path.parent.relative_to(ROOT).parts) in PUBLIC
        assert ("Private" in ast.get_docstring(ast.parse(path.read_text()))) != public, path


def test_heavy_libraries_load_only_where_they_are_used():
    code = (
        "import sys, fedsketch.cli\n"
        "assert 'torch' not in sys.modules\n"
        "import fedsketch.sketch, fedsketch.clipping, fedsketch.sketchedsgd\n"
        "assert not {'cryptography', 'dp_accounting'} & set(sys.modules)\n"
        "import fedsketch.engines.local\n"
        "from fedsketch.distributed import make_private\n"
        "assert not {'flwr', 'ray', 'mpi4py', 'opacus', 'cupy'} & set(sys.modules)\n"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
