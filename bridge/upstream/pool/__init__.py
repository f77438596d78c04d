"""Decides which upstream session a call runs on.

key.py            which calls may share a session, and what its server is offered
era_choice.py     whether a call goes to its client's legacy pool or to the modern one
lease.py          leases, and the rule for whose question it is
queue.py          one pool: its sessions, and the calls that wait for them
slot.py           the places within `max_sessions`, and which one is taken back
sessionless.py    the callers of a modern URL, who need no place and no handshake
crashes.py        backs off for a client whose processes keep exiting
start_failures.py why starts have failed, for the server and for each caller's credentials
supervisor.py     all the pools of a generation: it starts sessions, and backs off
interactivity.py  finds out whether a server asks questions

A call is *askable* if its method allows questions, and its session has offered the server a way to ask them.
On an interactive server, an askable call's lease keeps other askable calls off its session, unless it
has given up its *turn* (legacy/turns.py). Until a server has asked a question, the first call of each tool is
a *trial*, which other calls briefly wait for.
"""
