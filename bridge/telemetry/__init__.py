"""What is recorded of calls: logs, metrics, traces and usage."""
