"""Assertions that several test modules share."""

import torch


def assert_close_to_peak(actual, expected, tolerance):
    """Assert that the largest error is at most ``tolerance`` times the largest magnitude of ``expected``."""
    atol = tolerance * float(expected.detach().abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, check_dtype=False)
