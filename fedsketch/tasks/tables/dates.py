"""Reads dates and times that can be read in only one way."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsketch.tasks.tables.cells import as_numpy, matches

UNCLEAR = r"^\d\d?[/-]\d\d?[/-]\d\d(?:\d\d)?(?:$|[ T])"  # either the day or the month may come first
_TIME = (
    r"(?:[ T](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?:Z|UTC|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_FORMS = (
    r"^(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)" + _TIME,
    r"^(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})" + _TIME,
)


def days_of(texts: pa.Array) -> np.ndarray:
    """The days since 1970 of 2024-12-31 or 31.12.2024, with any time of day, else NaN. A time without a zone is UTC."""
    days = np.full(len(texts), np.nan)
    for form in _FORMS:
        if (chosen := matches(texts, form)).any():
            days[chosen] = _days(pc.extract_regex(texts.filter(chosen), form))
    return days


def _days(fields: pa.StructArray) -> np.ndarray:
    year, month, day, hour, minute, second, zone_hour, zone_minute = (
        as_numpy(pc.ascii_lpad(fields.field(name), 1, "0").cast(pa.float64()))
        for name in ("year", "month", "day", "hour", "minute", "second", "zone_hour", "zone_minute")
    )
    months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    first, following = (x.astype("datetime64[D]").astype(np.int64) for x in (months, months + np.timedelta64(1, "M")))
    zone = np.where(as_numpy(pc.equal(fields.field("sign"), "-")), -1, 1) * (60 * zone_hour + zone_minute)
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    real &= (hour <= 24) & (minute < 60) & (second < 61)
    return np.where(real, (86400 * (first + day - 1) + 60 * (60 * hour + minute - zone) + second) / 86400, np.nan)
