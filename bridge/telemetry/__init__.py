"""What is recorded of calls. A call's arguments and results never are.

recorder.py         the middleware that records each call in all of the ways below
logs.py             the formats of the log
log_writer.py       writes the log without waiting for its reader
metrics.py          Prometheus metrics
snapshot.py         what each server gives them at a scrape
memory_metrics.py   the metrics of the memory bound
tracing.py          OpenTelemetry spans
usage.py            the counts that `report` shows
usage_store.py      keeps them, and their file
evidence.py         what a rollout has shown of its two sides
rollout_metrics.py  the metrics of that evidence
masking.py          masks credentials for `tap`
waiting_calls.py    legacy clients' calls that wait for an answer

A *program* is a kind of client, as it describes itself: a name, a version and a revision.
"""
