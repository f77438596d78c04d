"""Upstream sessions with legacy servers.

session.py          `SharedSession` for many clients, and `DedicatedSession` for one legacy client
question_router.py  relays, answers or refuses each of the server's questions
turns.py            under `lease = "turn"`, which of a shared session's calls may run
url_elicitation.py  turns error -32042 into questions and a retry
paging.py           finds the end of a list whose last page has a cursor
task_runner.py      runs a tool as a task
"""
