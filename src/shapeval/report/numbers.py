"""The number format of tables."""

import numpy as np
import pandas as pd


def choose_decimal_count(means: pd.Series) -> int:
    """Choose the number of decimals for a table, such that its largest mean has three significant digits."""
    return int(np.clip(2 - np.floor(np.log10(0.999 * means.abs().max() or 1)), 0, 10))


def format_number(value: float, decimal_count: int) -> str:
    """Format ``value`` with a true minus sign, or return an empty string for NaN."""
    return "" if pd.isna(value) else f"{value:z,.{decimal_count}f}".replace("-", "\N{MINUS SIGN}")
