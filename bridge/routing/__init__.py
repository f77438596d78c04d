"""Finds the generation that takes a call, starting from its server's name.

A *rollout* moves a server's clients by degrees from one set of settings to another. Its two *sides* are the
current generation and the next. A *follow-up* is a retry or a poll, which must go to the generation that
gave the outcome before it.

registry.py         the configured servers and groups, across reloads
mount.py            what a server and a group have in common: their fronts
server.py           one server: its middleware and its rollout
group/              several servers, served as one
dispatch.py         the upstream that hands each call to one generation
rollout.py          a server's generations, and which side a client is on
trial/              compares a rollout's sides, falls back and rolls back
mirror/             the middleware that sends copies of reads to the next side
generation.py       one generation
health.py           a generation's health, and the checks that keep it true
failure_streak.py   whether a server's calls keep failing
follow_ups.py       the follow-ups that keep an old generation running
loss_notices.py     the middleware that tells a client when its state has been lost
tool_filter.py      the middleware that withholds tools
access_guard.py     stops a waiting call whose caller has lost access
caller_share.py     the middleware that refuses calls to a caller who does not read its responses
resubscribe.py      keeps a subscription going when its generation fails or changes
process_context.py  what all the servers of a process share
"""
