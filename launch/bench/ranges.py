"""argparse types for flags whose numbers must lie in a range."""

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import Any


def _within(kind: type, minimum: float, maximum: float, wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if minimum <= value <= maximum:
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


SIZE = _within(int, 0, 10**7, "a whole number from 0 to 10,000,000")
COUNT = _within(int, 1, 10**7, "a whole number from 1 to 10,000,000")
FRACTION = _within(float, 0, 1, "a number from 0 to 1")
POSITIVE = _within(float, 1e-6, math.inf, "a number above 0, or inf")
