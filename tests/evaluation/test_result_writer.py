import threading
from functools import partial

import pytest

from shapeval.evaluation import ResultWriter


def test_operations_of_one_sample_run_in_order_while_caller_continues():
    written = []
    release = threading.Event()
    with ResultWriter() as writer:
        writer.submit("a", [release.wait])
        for index in range(20):
            writer.submit("a", [partial(written.append, index)])
        assert written == []
        release.set()
    assert written == list(range(20))


def test_failed_write_skips_later_operations_and_raises():
    def fail():
        raise OSError("No space left on device")

    written = []
    with ResultWriter() as writer:
        writer.submit("a", [fail, partial(written.append, "record")])
        with pytest.raises(OSError, match="No space left"):
            writer.wait_until_idle()
        with pytest.raises(OSError, match="No space left"):
            writer.submit("b", [partial(written.append, "map")])
    assert written == []
