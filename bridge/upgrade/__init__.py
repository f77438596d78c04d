"""Replaces the running bridge with a new process, and loses no call.

The *main* process is the one that has the listeners. In an upgrade it starts a *successor* from the installed
command, and when that is ready, makes the *handover*. From then on the successor is the main process, and the
old one is a *predecessor*. It takes no new work, and stays for what it *holds*: calls, tasks, and sessions
with state. The main process forwards the requests for those to it, over a *link* that only the two of them
have.

A predecessor tells the main process every second what it still holds, and what it has counted. If the main
process is upgraded in its turn, it hands over its links too. So there may be several predecessors, and each
talks to whichever process is the main one.

formats.py       the messages between the processes, which are a versioned format
successor.py     the old process's side of the handover
takeover.py      the new process's side
link.py          connections between two processes, which have no address
holdings.py      which requests belong to a predecessor
survey.py        what a predecessor must keep of one server
hold.py          keeps that, and lets go of the rest
retirement.py    a predecessor's life, from the handover to its exit
predecessors.py  the main process's view of its predecessors
router.py        decides which process serves a request
ledger.py        moves counts and notes about clients between processes, so that none is lost or doubled
"""
