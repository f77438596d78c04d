"""Which bridge the running task belongs to, since several may share the test's process."""

from contextvars import ContextVar

CURRENT = ContextVar("the MemoryDaemon of this task")
