"""The error that users are meant to read."""


class FedsketchError(ValueError):
    """A setting, model, file or message that fedsketch refuses. The text is one line that names the cause."""
