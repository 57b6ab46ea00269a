"""The pages' Jinja templates. They are Python, since Flower's app bundle takes no other files."""

from fedsketch.reports.page.style import STYLE

_PARTS = """
{% macro line(points) %}{% for x, y in points %}{{ x }},{{ y }} {% endfor %}{% endmacro %}

{% macro plot(p) %}
<svg class="plot" viewBox="0 0 {{ p.width }} {{ p.height }}" role="img" aria-label="{{ p.title }}">
{% for y, text in p.y_ticks %}
<line x1="{{ p.left }}" x2="{{ p.right }}" y1="{{ y }}" y2="{{ y }}"/>
<text x="{{ p.left - 6 }}" y="{{ y }}" dy="4" text-anchor="end">{{ text }}</text>
{% endfor %}
{% for x, text in p.x_ticks %}
<line x1="{{ x }}" x2="{{ x }}" y1="{{ p.bottom }}" y2="{{ p.bottom + 4 }}"/>
<text x="{{ x }}" y="{{ p.bottom + 16 }}" text-anchor="middle">{{ text }}</text>
{% endfor %}
<text x="{{ (p.left + p.right) / 2 }}" y="{{ p.height - 2 }}" text-anchor="middle">{{ p.x_title }}</text>
<text transform="translate(10 {{ (p.top + p.bottom) / 2 }}) rotate(-90)" text-anchor="middle">{{ p.y_title }}</text>
<polyline class="guide" points="{{ line(p.guide) }}"/><polyline points="{{ line(p.points) }}"/>
{% for x, y in p.points if p.dots or p.points|length == 1 %}<circle cx="{{ x }}" cy="{{ y }}" r="3.5"/>{% endfor %}
</svg>
{% endmacro %}

{% macro cards(all) %}
<div class="cards">
{% for card in all %}
<div class="card"><h3>{{ card.name }}</h3><p class="soft">{{ card.about }}</p>
{% if card.importance is not none %}
<svg class="importance" role="img" aria-label="Importance: {{ card.importance }}% of the largest">
<rect width="{{ card.importance }}%" height="100%"/></svg>
{% endif %}
{% for panel in card.panels %}
{% if panel.caption %}<p class="strong">{{ panel.caption }}</p>{% endif %}
{% if panel.plot %}{{ plot(panel.plot) }}{% endif %}
<div class="bars">
{% for bar in panel.bars %}
<span class="label" title="{{ bar.label }}">{{ bar.label }}</span>
<svg class="bar" aria-hidden="true">
<rect class="{{ 'negative' if bar.negative }}" x="{{ bar.start }}%" width="{{ bar.width }}%" height="100%"/></svg>
<span class="figure">{{ bar.text }}</span>
{% endfor %}
</div>
{% if panel.note %}<p class="soft">{{ panel.note }}</p>{% endif %}
{% endfor %}
</div>
{% endfor %}
</div>
{% endmacro %}
"""

_BASE = """<!DOCTYPE html>
{% import "parts" as parts %}
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{% block title %}{% endblock %}</title><style>{% include "style" %}</style></head><body>
<header><h1>{{ self.title() }}</h1>
<p class="soft">{{ facts.date }} &middot; {{ facts.sites }} site{{ "s" if facts.sites != 1 }}
{%- if facts.site_names %}: {{ facts.site_names[:30]|join(", ") }}{% endif %}
{%- if facts.site_names[30:] %} and {{ facts.site_names[30:]|length }} more{% endif %}</p></header>
<main>
<section class="guarantee{{ ' absent' if not guarantee.holds }}">
<h2>{{ guarantee.headline }}</h2><p>{{ guarantee.meaning }}</p>
{% if guarantee.cautions %}<ul>{% for text in guarantee.cautions %}<li>{{ text }}</li>{% endfor %}</ul>{% endif %}
</section>
{% if guarantee.observers %}
<table><tr><th>Observer</th><th class="figure">Epsilon</th></tr>
{% for who, epsilon in guarantee.observers %}
<tr><td>{{ who }}</td><td class="figure strong{{ ' absent' if epsilon is none }}">{{ epsilon|epsilon }}</td></tr>
{% endfor %}
</table>
<p class="soft small">The privacy statement below gives the conditions of each figure.</p>
{% endif %}
{% block results %}{% endblock %}
{% if values %}
<h2>The columns</h2>
<p>{% if facts.units %}Counted on {{ facts.units|counted }} {{ units }}. {% endif %}

A curve gives the share of values at or below each point, and bars give the frequent categories.
{% if guarantee.observers %}All figures have noise in them, which can hide rare values and gaps, or make some up.
{% endif %}</p>
{% for text in facts.notes %}<p class="soft small">{{ text }}</p>{% endfor %}
{{ parts.cards(values) }}
{% endif %}
{% if facts.stages and guarantee.observers %}
<h2>Where the privacy budget went</h2>
<table><tr><th>Stage</th><th>{{ units }}</th><th colspan="2">Share of their budget</th>
<th class="figure">Epsilon alone</th></tr>
{% for stage in facts.stages %}
<tr><td class="name">{{ stage.name[:1]|upper }}{{ stage.name[1:] }}</td>
<td>{{ "Held out" if stage.held_out else "Not held out" if facts.held_out else "All" }}</td>
<td width="30%"><svg class="bar" aria-hidden="true"><rect width="{{ stage.share|percent }}" height="100%"/></svg>
</td><td class="figure" width="1">{{ stage.share|percent }}</td>
<td class="figure">{{ stage.epsilon|epsilon if stage.epsilon is not none }}</td></tr>
{% endfor %}
</table>
<p class="soft small">Stages are accounted together, which costs less than the sum of their epsilons.
{% if facts.stages|selectattr("held_out")|list %}
Held-out {{ units }} take no part in training, so they have a whole budget of their own.
{% endif %}</p>
{% endif %}
{% if facts.public %}
<h2>What was declared public</h2><p>No guarantee covers these.</p>
<ul>{% for text in facts.public %}<li>{{ text }}</li>{% endfor %}</ul>
{% endif %}
{% if statement %}<h2>Privacy statement</h2>{% for text in statement %}<p>{{ text }}</p>{% endfor %}{% endif %}
{% if summary.get("settings") %}
<h2>Settings</h2>
<dl>{% for name, value in summary["settings"]|dictsort %}
<div><dt>{{ name|replace("_", "-") }}</dt>
<dd>{{ value|join(", ") if value is sequence and value is not string else "%g"|format(value) if value is float
  else value }}</dd></div>
{% endfor %}</dl>
{% endif %}
</main><footer>Made by fedsketch {{ summary.get("fedsketch", "") }}</footer></body></html>
"""

_REPORT = """{% extends "base" %}
{% block title %}Model report{% if facts.label %}: {{ facts.label }}{% endif %}{% endblock %}
{% block results %}
{% import "parts" as parts %}
<h2>How well the model does</h2>
{% if metrics %}
<p>
{% if facts.held_out %}
{% set count = (facts.evaluation or {}).get("units") %}
Measured on {{ count|counted if count }}
{{ units }} that the sites held out of training.
{% if metrics|selectattr("interval")|list %}
The intervals allow for the size of that sample{{ " and for the privacy noise" if guarantee.observers }}.
{% endif %}
{% else %}
Measured on the server's test set, which is treated as public.
{% endif %}
{% if facts.classes|length == 2 %}A case is a record of the class &ldquo;{{ facts.classes[1] }}&rdquo;. {% endif %}
Results at other sites, or at other times, may differ.</p>
{% set intervals = metrics|selectattr("interval")|list %}
<table><tr><th>Measure</th><th class="figure">Value</th>
{% if intervals %}<th class="figure">95% interval</th>{% endif %}<th class="meaning">Meaning</th></tr>
{% for row in metrics %}
<tr><td class="name">{{ row.title }}</td><td class="figure strong">{{ row.value }}</td>
{% if intervals %}<td class="figure">{{ row.interval }}</td>{% endif %}
<td class="meaning soft small">{{ row.meaning }}</td></tr>
{% endfor %}
</table>
{% elif facts.held_out %}
<p><b>This is not known.</b> Too few {{ units }} were held out and scored for any figure to be trusted.</p>
{% else %}
<p><b>This is not known.</b> No test set was scored here, and the run held nothing out.
Test the model before you use it.</p>
{% endif %}
<div class="charts">
{% for plot, note in charts %}
<figure><figcaption><h3>{{ plot.title }}</h3><p>{{ note }}</p></figcaption>{{ parts.plot(plot) }}</figure>
{% endfor %}
</div>
{% if charts and facts.held_out and guarantee.observers %}
<p class="soft small">The curves have noise in them too, so judge their shape and not their single points.</p>
{% endif %}
{% if effects %}
<h2>Each column's effect</h2>
<p>What each value adds to the prediction, in {{ facts.effect_unit }}, on one scale for all columns.
{% if facts.classes|length == 2 %}
Above zero raises the risk of &ldquo;{{ facts.classes[1] }}&rdquo;, and a difference of 0.7 doubles its odds.
{% elif facts.classes %}
Above zero makes that class more likely, compared with the others.
{% endif %}
{% if effects[0].importance is not none %}The dark line under a name shows a column's importance. {% endif %}
These are associations and not causes
{{- ", and small ones, or those of rare values, may be noise" if guarantee.observers }}.</p>
{% for text in facts.notes %}<p class="soft small">{{ text }}</p>{% endfor %}
{{ parts.cards(effects) }}
{% endif %}
{% endblock %}
"""

_DESCRIPTION = """{% extends "base" %}{% block title %}Description of the data{% endblock %}"""

TEMPLATES = {"style": STYLE, "parts": _PARTS, "base": _BASE, "report": _REPORT, "description": _DESCRIPTION}
