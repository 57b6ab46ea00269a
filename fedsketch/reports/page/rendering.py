"""Fills the templates. Every value is escaped, so users' text stays text."""

import functools
import re
from typing import TYPE_CHECKING, Any

from fedsketch.reports.page import columns, results, wording
from fedsketch.reports.page.facts import Facts
from fedsketch.reports.page.templates import TEMPLATES

if TYPE_CHECKING:
    import jinja2

# Control characters, those that reverse the text around them, and those that UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # only the end of a run needs it

    environment = jinja2.Environment(
        loader=jinja2.DictLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": wording.number, "percent": wording.percent, "epsilon": wording.rounded_up}
    environment.filters["counted"] = wording.counted
    return environment


def _page(template: str, facts: Facts, **parts: Any) -> str:
    stored = facts.summary.get("privacy_statement")
    html = (_environment().get_template(template)).render(
        facts=facts,
        summary=facts.summary,
        guarantee=wording.guarantee(facts.summary, facts.sites_per_person),
        units=wording.unit_names(facts.summary),
        statement=facts.statement or ([stored] if stored else []),
        **parts,
    )
    return _UNPRINTABLE.sub("\ufffd", html)


def render(facts: Facts) -> str:
    """The report of a run. Write it as UTF-8."""
    effects = columns.effect_cards(facts.columns)
    values = [] if effects else columns.value_cards(facts.columns)
    rows, charts = results.metric_rows(facts), results.charts(facts)
    return _page("report", facts, metrics=rows, charts=charts, effects=effects, values=values)


def render_description(facts: Facts) -> str:
    """The columns' values and the guarantee, with no model."""
    return _page("description", facts, values=columns.value_cards([*filter(None, [facts.outcome]), *facts.columns]))
