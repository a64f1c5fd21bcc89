"""Failures whose message is written for the user."""


class EngineError(Exception):
    """The engine cannot start or go on."""


class OptionError(EngineError):
    """An option or a checkpoint that can never work as given."""


class DoesNotFit(OptionError):
    """The model cannot be laid out on these GPUs."""
