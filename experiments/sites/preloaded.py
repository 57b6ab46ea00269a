"""What the commands would each import for themselves."""

import gc
import importlib
import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # as the commands do, before they import anything
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
for module in (
    "fedsketch.engines.sites.server",
    "fedsketch.engines.sites.site",
    "fedsketch.reports.report",
    "fedsketch.tasks.tables.task",
    "scipy.optimize",
    "torch._dynamo",
):
    importlib.import_module(module)
gc.freeze()
