"""The rows that a check reports."""

from typing import Literal, NamedTuple

# A speed that falls short of its target is "short", and does not fail the run. A row with no result only informs.
Result = Literal["PASS", "FAIL", "met", "short", "not run", ""]


class Row(NamedTuple):
    name: str
    measured: str
    wanted: str = ""
    result: Result = ""
    value: float | None = None  # the measured number, for scripts


def expect(name: str, measured: str, wanted: str, passed: bool) -> Row:
    return Row(name, measured, wanted, "PASS" if passed else "FAIL")


def error_within(name: str, error: float, limit: float) -> Row:
    return Row(name, f"{error:.1e}", f"<= {limit:.0e}", "PASS" if error <= limit else "FAIL", error)
