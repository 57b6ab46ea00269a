"""The two halves of a Flower app: `serve` for a ServerApp and `respond` for a ClientApp."""

from fedsketch.engines.flower.client import respond
from fedsketch.engines.flower.server import serve

__all__ = ["respond", "serve"]
