"""The error that users are meant to read."""


class FedsketchError(ValueError):
    """A setting, model, file or message that fedsketch refuses. The text is one line that names the cause."""


class Diverged(FedsketchError):
    """Private: training has blown up, or is sure to."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}: lower the learning rate")


class Abandoned(FedsketchError):
    """Private: a round gives no total. Whatever the clients have sent stays charged."""
