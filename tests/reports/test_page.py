import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from fedsketch.reports.page import Column, Effect, Facts, Stage, render, render_description
from fedsketch.reports.page.geometry import Axis, Plot, bars

RELEASED = sorted((Path(__file__).parents[1] / "release/0.1.0/finished").glob("*/summary.json"))
SUMMARY = {
    "guarantee": "holds",
    "unit": "person",
    "epsilon": 2.9991,
    "delta": 1e-5,
    "epsilon_against_server": 2.9991,
    "epsilon_against_cheating_server": 7.5,
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._texts = [], [], []
        self.feed(html.encode().decode())
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)


def facts(text="word", value=0.5, **summary):
    line = [(0, -value), (1, 0), (2, 0.1), (value * 100, value)]
    effects = [Effect(curve=line, missing=value, output=text)], [Effect(levels=[(text, value), ("b", -0.2)])]
    return Facts(
        summary=SUMMARY | {"settings": {text: text, "list": [text]}, "not_private": [text]} | summary,
        date=text,
        sites=2,
        site_names=[text, "b"],
        statement=[text],
        public=[text],
        stages=[Stage(text, 1, 2.9991), Stage("evaluation", 1, held_out=True)],
        evaluation={
            "metrics": {text: value, "auroc": 0.8123, "true_rate": 0.113},
            "intervals": {"auroc": [0.79, 0.83]},
            "curves": {name: {"x": [0, 0.2, 1], "y": [0, value, 1]} for name in ("roc", "calibration", text)},
            "units": 8437,
        },
        held_out=True,
        label=text,
        classes=["no", text],
        effect_unit=text,
        columns=[
            Column(name="minor", kind="date", quantiles=[(0, 0), (0.5, 365), (1, value * 1e3)], effects=effects[0]),
            Column(name=text, kind=text, missing_share=value, categories=[(text, value)], effects=effects[1]),
            Column(name="major", kind="number", importance=value),
        ],
    )


def test_the_report_leads_with_the_guarantee_and_rounds_epsilon_up():
    text = Page(render(facts())).text
    parts = [
        "epsilon 3, for all the records of one person",
        "at most 20.1 times",
        "1 in 100,000",
        "follows the protocol 3 ",
        "if it cheats 7.5",
        "about 8,440 people",
        "AUROC 0.812 0.790 to 0.830",
        "Observed rate 11.3%",
        "ROC curve",
        "major",
        "minor",
        "Where the privacy budget went",
        "What was declared public",
        "Settings",
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places) and "must be trusted" not in text


@pytest.mark.parametrize("page", [render, render_description])
@pytest.mark.parametrize(
    ("summary", "said", "unsaid"),
    [
        ({"guarantee": "void"}, "guarantee is void", "epsilon 3"),
        ({"guarantee": "none", "epsilon": None}, "no privacy guarantee", "budget"),
        ({"epsilon": math.inf}, "no privacy guarantee", "Differentially"),
        ({"epsilon": 900}, "too large", "at most"),
        ({"epsilon_against_server": None}, "must be trusted", "protocol 3"),
        ({"epsilon": 1.2, "planned_epsilon": 3}, "epsilon 3,", "1.2"),
        ({"epsilon_if_cohorts_are_seen": 9.25}, "each round 9.25", "void"),
        ({"unit": "example"}, "several records is protected less", "people"),
    ],
)
def test_a_page_is_blunt_about_the_limits(page, summary, said, unsaid):
    text = Page(page(facts(**summary))).text
    assert said in text and unsaid not in text


@pytest.mark.parametrize("page", [render, render_description])
@pytest.mark.parametrize(
    "text", ["<script>alert(1)</script>", '"><img src=x onerror=y>', "</title></style></svg><!--", "{{ 7 * 7 }}&lt;"]
)
def test_users_text_stays_text(page, text):
    plain, hostile = Page(page(facts())), Page(page(facts(text)))
    assert hostile.tags == plain.tags and hostile.text.count(text) >= 8
    assert [name for name, _ in hostile.attributes] == [name for name, _ in plain.attributes]


def test_characters_that_cannot_be_shown_are_replaced():
    assert "a\ufffd\ufffd\ufffdb" in Page(render(facts("a\0\u202e\udc80b"))).text


def test_a_page_needs_nothing_from_outside():
    html = render(facts())
    page = Page(html)
    assert not {"script", "link", "img", "iframe", "object"} & set(page.tags)
    assert not {"src", "href"} & dict(page.attributes).keys() and not re.search(r"url\(|@import|://", html)


@pytest.mark.parametrize("value", [0, math.nan, math.inf, -1e308, 1e-320, 1e30])
def test_odd_numbers_leave_the_charts_whole(value):
    for page in render, render_description:
        places = [x for name, x in Page(page(facts(value=value))).attributes if name in ("points", "x", "y", "width")]
        assert places and not re.search("nan|inf", " ".join(places))


def test_a_description_shows_values_and_no_model():
    text = Page(render_description(facts())).text
    assert "Median 1971-01-01" in text and "50% missing" in text and "epsilon 3" in text
    assert "AUROC" not in text and "effect" not in text


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.parent.name)
def test_a_released_summary_is_enough(path):
    summary = json.loads(path.read_text())
    text = Page(render(Facts(summary=summary, date="today", sites=summary["clients"]))).text
    assert f"Loss {summary['loss']:.3f}" in text and summary["privacy_statement"] in text


def test_history_is_charted_and_missing_results_are_admitted():
    history = [{"round": round, "loss": None if round == 2 else 1 / round} for round in range(1, 5000)]
    bare = Facts(summary=SUMMARY | {"history": history}, date="today", sites=1)
    assert "During training" in render(bare) and "held nothing out" in render(bare) and len(render(bare)) < 20000
    assert "Too few people" in render(replace(bare, held_out=True))


def test_points_and_bars_lie_where_their_axes_say():
    axis = Axis.linear([0.3, 9.1])
    plot = Plot("", [(0, 10), (4, 4)], axis, axis, (400, 300))
    across, up = ({text: place for place, text in ticks} for ticks in (plot.x_ticks, plot.y_ticks))
    assert plot.points == [(plot.left, plot.top), (across["4"], up["4"])]
    assert [bar[2:] for bar in bars([("a", -1), ("b", 2)], -2, 2, str)] == [(25, 25, True), (50, 50, False)]
    assert Axis.for_column([0, 1, 2, 3, 1000], str, 4).place(2) == 0.5
