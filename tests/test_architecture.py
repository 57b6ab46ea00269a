import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "fedsketch"
ROOMS = [
    "errors",
    "kernels",
    "sketch",
    "clipping",
    "privacy",
    "methods",
    "protocol",
    "sketchedsgd",
    "distributed",
    "reports",
    "tasks",
    "engines",
    "commands",
]


def test_a_folder_imports_only_from_those_below_it():
    for rank, room in enumerate(ROOMS):
        for path in (PACKAGE / room).rglob("*.py"):
            imports = [
                node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            used = {name.split(".")[1] for name in imports if name.startswith("fedsketch.")}
            assert used <= set(ROOMS[: rank + 1]), path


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
