"""Counting in whole blocks."""


def ceil_div(length: int, unit: int) -> int:
    return (length + unit - 1) // unit


def round_up(length: int, unit: int) -> int:
    return ceil_div(length, unit) * unit
