"""Parses what a user asks of the stored history: a start, a key to sum by, and prices."""

import math
import re
from collections.abc import Iterable

from lease_reaper.model.errors import UsageError
from lease_reaper.reports.usage_sums import KEYS
from lease_reaper.runtime import clock
from lease_reaper.views.documents import moment

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_AGE = re.compile(r"(\d{1,6}(?:\.\d+)?)([smhdw])")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_HIGHEST_PRICE = 1e9


def parse_since(text: str) -> float:
    """The Unix time for an age such as 7d, for a time, or for the start of a UTC date."""
    given = text.strip().lower()
    if given and not _AGE.sub("", given):
        age = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in _AGE.findall(given))
        return max(0, clock.wall_time() - age)
    try:
        return moment(f"{given}T00:00:00Z" if _DATE.fullmatch(given) else given.upper())
    except (ValueError, OverflowError):
        wanted = "an age, such as 90m or 7d, or a time, such as 2027-01-31T09:00:00Z"
        raise UsageError(f"--since {text!r} is not {wanted}.") from None


def parse_key(text: str) -> str:
    if (key := text.strip().lower()) in KEYS:
        return key
    raise UsageError(f"--by {text!r} is not one of: {', '.join(KEYS)}.")


def parse_prices(texts: Iterable[str]) -> dict[str, float]:
    """The price of a GPU-hour by model, from texts such as H100=3.50."""
    prices: dict[str, float] = {}
    for text in texts:
        model, _, amount = (each.strip() for each in text.partition("="))
        try:
            price = float(amount)
        except ValueError:
            price = math.nan
        if not (model and 0 <= price <= _HIGHEST_PRICE):
            raise UsageError(f"--price {text!r} is not MODEL=PER_HOUR, such as H100=3.50.")
        if model.lower() in map(str.lower, prices):
            raise UsageError(f"--price is given twice for {model}. Give each model one price.")
        prices[model] = price
    return prices
