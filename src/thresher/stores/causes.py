"""Finds a driver's error behind whatever a handler has wrapped it in."""


def causes(error: BaseException | None) -> list[BaseException]:
    """The error, and those that led to it."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__cause__ or error.__context__
    return list(chain.values())
