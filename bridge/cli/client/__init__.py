"""The bridge as a client, for a person at a terminal.

It needs no front: the commands call a generation's upstream, and are themselves the peer of the call.

tools.py       the `tools` command
call.py        the `call` command
target.py      which server the flags name
own_server.py  what follows from one user having a server to themselves; `stdio` uses it too
visit.py       starts or reaches that server, lists its tools, and leaves nothing running
listing.py     the tools, as text
tool_call.py   one call, from its arguments to its result
shapes.py      what a JSON Schema allows, as far as a command line needs to know
values.py      from typed text to JSON
arguments.py   from `KEY=VALUE` words to a call's arguments
content.py     results and messages, as text
console.py     lines to and from the person
questions.py   puts a server's question to the person
forms.py       the fields of a form
"""
