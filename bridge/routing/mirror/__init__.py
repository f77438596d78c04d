"""Tries a rollout's next side on copies of real reads, before any client depends on it.

middleware.py   sends the copies, and counts what becomes of them
read_only.py    which tools a side marks as read-only
differences.py  where two results differ
"""
