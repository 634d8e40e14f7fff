"""Multi-process jobs, and every use of Lightning's internals."""

from shapeval.distributed.process_group import JobInterrupted, ProcessGroup

__all__ = ["JobInterrupted", "ProcessGroup"]
