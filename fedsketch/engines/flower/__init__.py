"""The two halves of a Flower app.

`serve` and `respond` run a task that the settings name. `SketchStrategy` and `respond_with` run the app's own objects.
"""

from fedsketch.engines.flower.client import respond, respond_with
from fedsketch.engines.flower.server import serve
from fedsketch.engines.flower.strategy import SketchStrategy

__all__ = ["SketchStrategy", "respond", "respond_with", "serve"]
