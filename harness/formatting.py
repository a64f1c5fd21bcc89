"""Numbers and names as people read them."""

import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from cbench.engine.core.wording import flag as flag
from cbench.engine.core.wording import pluralize as pluralize
from cbench.engine.core.wording import suggestion as suggestion

UNKNOWN = "–"


def number(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if value == 0 or abs(value) >= 99.95:
        return f"{value:z,.0f}"
    text = f"{value:.{min(2 - math.floor(math.log10(abs(value))), 6)}f}"
    return text.rstrip("0").rstrip(".")


def milliseconds(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    return f"{number(value / 1000)} s" if abs(value) >= 999.5 else f"{number(round(value, 2))} ms"


def beside_limit(value_ms: float, limit_ms: float) -> str:
    """A latency just over its limit gets the digits that show it."""
    text = milliseconds(value_ms)
    return f"{value_ms:,.6g} ms" if value_ms > limit_ms and text == milliseconds(limit_ms) else text


def seconds(value: float | None) -> str:
    if value is not None and value >= 120:
        return f"{number(value / 3600)} h" if value >= 7200 else f"{number(value / 60)} min"
    return milliseconds(None if value is None else value * 1000)


def elapsed(time_s: float) -> str:
    """A time from the start of a curve, as options take it, such as 7h30m."""
    if time_s < 60 or time_s % 1:
        return f"{time_s:.12g}s"
    parts = {"h": int(time_s) // 3600, "m": int(time_s) // 60 % 60, "s": int(time_s) % 60}
    return "".join(f"{amount}{unit}" for unit, amount in parts.items() if amount)


def percent(fraction: float | None) -> str:
    """Never rounds to 100% or to 0%."""
    if fraction is None or not math.isfinite(fraction):
        return UNKNOWN
    if 0.9995 <= fraction < 1 or 0 < fraction < 0.0005:
        return ">99.9%" if fraction > 0.5 else "<0.1%"
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def signed_percent(change: float) -> str:
    return f"{change:+,.0%}" if abs(change) >= 0.0995 else f"{change:+.1%}"


def per_second(rate: float | None) -> str:
    return UNKNOWN if rate is None else f"{number(rate)}/s"


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    return f"${amount:,.2f}" if amount >= 1 or amount == round(amount, 2) else f"${amount:#.3g}"


UNIT_FORMATS = {"ms": milliseconds, "per_s": number, "fraction": percent}  # by Metric.unit


def value_range(low: float | None, high: float | None, format_: Callable[[float], str]) -> str:
    """An interval, of which None is an unbounded end."""
    if low is not None and high is not None:
        return f"{format_(low)} to {format_(high)}"
    if low is not None:
        return f"{format_(low)} or more"
    return "unbounded" if high is None else f"at most {format_(high)}"


def bounded_range(low: float | None, high: float | None, format_: Callable[[float], str]) -> str:
    """Empty for an interval with an open end, or with no width to show."""
    return "" if low is None or high is None or format_(low) == format_(high) else value_range(low, high, format_)


def listed(names: Sequence[str]) -> str:
    """Like: a, b and c."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def capitalize(text: str) -> str:
    """Unlike str.capitalize, it leaves acronyms alone."""
    return text[:1].upper() + text[1:]


def option_words(settings: Mapping[str, object]) -> list[str]:
    """Settings as the words of a command line."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, Mapping):
            words += [word for tenant, weight in value.items() for word in ("--tenant-weight", f"{tenant}={weight}")]
        else:
            text = f"{value:g}" if isinstance(value, float) else str(value)
            words += ["--set", f"{name}={text}"] if "." in name else [flag(name), text]
    return words


def as_flags(settings: Mapping[str, object]) -> str:
    return " ".join(option_words(settings))


def plain(text: str) -> str:
    """Text from a file or a server, without terminal control characters."""
    return "".join("?" if char != "\n" and unicodedata.category(char) in ("Cc", "Cf", "Cs") else char for char in text)
