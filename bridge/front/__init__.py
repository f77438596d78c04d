"""The fronts: they take a client's requests, make calls of them, and answer in the client's own era.

endpoint.py        classifies each HTTP request, and hands it to the front for its era
stdio.py           does the same for one client on a pair of pipes
modern/            the front for modern clients
legacy/            the front for legacy clients
context.py         what all the fronts of one server share
client_tap.py      shows `tap` the messages of an endpoint's clients
task_store.py      the tasks that the bridge runs on behalf of clients of either era
open_questions.py  the questions of one call that a modern client has yet to answer
"""
