"""The rows that the Variables panel, Watch, hover and the console show for tensors, models and optimizers."""


def install() -> None:
    """Call once the program has imported torch."""
    from .bridge import connect

    connect()
