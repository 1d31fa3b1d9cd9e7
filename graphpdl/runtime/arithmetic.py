"""Integer arithmetic that Python lacks."""


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def next_power_of_two(count: int) -> int:
    """The least that is at least `count`, which is positive."""
    return 1 << (count - 1).bit_length()
