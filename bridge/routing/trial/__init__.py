"""Finds out from real calls whether a rollout's next side can be trusted, and keeps its faults from clients.

trial.py        counts each side's calls, and rolls back
error_watch.py  whether next's errors call for a rollback
file.py         keeps the evidence across restarts
fallback.py     which calls may go to current when next has not run them
"""
