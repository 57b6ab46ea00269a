"""What a site tells the server before any run, and the defaults that the server takes from that."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from fedsketch.config import policy
from fedsketch.config.plugins import choose
from fedsketch.errors import FedsketchError
from fedsketch.privacy.ledger import Trust
from fedsketch.privacy.secure_sum import MOST_MEMBERS
from fedsketch.privacy.units import UNITS
from fedsketch.settings import Settings, parse
from fedsketch.tasks.folders import key

_QUORUM = 0.75


class Offer(pydantic.BaseModel):
    """The part of site.toml that is public. None of it depends on a row."""

    columns: list[str] = []
    unit: Literal["example", "person", "client"] = "example"
    person_column: str | None = None
    trust: Trust = "secure-sum"
    smallest_cohort: int = pydantic.Field(default=2, ge=2, le=MOST_MEMBERS)
    colluders: int = pydantic.Field(default=1, ge=1, lt=MOST_MEMBERS)

    @classmethod
    def of(cls, site: policy.Site) -> "Offer":
        return cls(**site.model_dump(include=set(cls.model_fields)))


def _common_columns(offers: Mapping[str, Offer], label: str | None) -> list[str]:
    named = {key(column): column for offer in offers.values() for column in offer.columns}
    lacking = {name: named.keys() - set(map(key, offer.columns)) for name, offer in offers.items()}
    for name, absent in lacking.items():
        if label and (key(label) in absent or key(label) not in named):
            raise FedsketchError(f"site {name} does not offer the label {label!r}: see columns in its site.toml")
        if absent:
            shown = ", ".join(repr(named[column]) for column in sorted(absent)[:20])
            logging.getLogger(__name__).warning("site %s lacks %s, which the run therefore leaves out", name, shown)
    return [column for name, column in named.items() if not any(name in absent for absent in lacking.values())]


def with_offers(settings: Settings, offers: Mapping[str, Offer], sites: int) -> Settings:
    """Fills in what the operator left out, so that the run fits what the sites have said that they accept."""
    found: dict[str, Any] = {"clients": sites, "unit": max((x.unit for x in offers.values()), key=list(UNITS).index)}
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    has_no_schema = settings.model == "additive" or not (settings.schema_file or settings.test_data)
    if settings.task == "csv" and has_no_schema and not settings.columns:
        found["columns"] = _common_columns(offers, settings.label)
    if settings.task == "csv" and given.get("unit", found["unit"]) == "person":
        found["person_column"] = next(filter(None, (offer.person_column for offer in offers.values())), None)
    if not settings.privacy:  # which every site will refuse, and say why
        return parse(found | given)
    alone = sites == 1 or any(offer.trust == "nobody" for offer in offers.values())
    found["noise"] = "worker" if alone or choose(settings).computes_on_workers(parse(found | given)) else "shared"
    if given.get("noise", found["noise"]) == "shared":
        found["colluders"] = colluders = max(offer.colluders for offer in offers.values())
        fewest = max(given.get("colluders", colluders) + 1, *(offer.smallest_cohort for offer in offers.values()))
        found["quorum"] = min(max(_QUORUM, fewest / sites), 1)
    return parse(found | given)
