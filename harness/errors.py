"""Failures whose message is written for the user."""


class CbenchError(Exception):
    """The measurement could not be made."""

    exit_code = 1


class BadInput(CbenchError):
    """A file or an option that can never work as given."""

    exit_code = 2
