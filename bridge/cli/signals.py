"""The signals that stop a command which serves. Under `serve`, SIGHUP reloads instead."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
