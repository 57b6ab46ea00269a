"""report.html: one self-contained page for a privacy officer and a clinician (docs/evaluation.md). Private."""

from fedsketch.problem.description import Column, Effect
from fedsketch.reports.page.facts import Facts, Stage
from fedsketch.reports.page.rendering import render, render_description

__all__ = ["Column", "Effect", "Facts", "Stage", "render", "render_description"]
