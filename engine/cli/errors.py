"""The failures that the command reports in a sentence, without a traceback."""


class CommandError(Exception):
    """The command could not do its work."""

    status = 1


class UsageError(CommandError):
    """The user's mistake. The message names the cause and, where there is one, the remedy."""

    status = 2
