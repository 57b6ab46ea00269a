"""Compression methods, a file each. Private."""

from fedsketch.methods.base import Method, Options
from fedsketch.methods.fetchsgd import FetchSGD
from fedsketch.methods.fresh import Fresh
from fedsketch.methods.uncompressed import Uncompressed

METHODS: dict[str, type[Method]] = {"fresh": Fresh, "fetchsgd": FetchSGD, "none": Uncompressed}

__all__ = ["METHODS", "Method", "Options"]
