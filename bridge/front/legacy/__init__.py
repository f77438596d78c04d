"""The front for legacy clients, which holds client sessions.

It puts questions to its client as requests, and so parks nothing. An *event stream* carries messages to a
legacy client, and can be resumed. Over Streamable HTTP each POST has one, and the client session's
*standalone* stream, which a GET reads, carries what belongs to no request. A *channel* is a connection with
one stream each way, as on stdio or HTTP+SSE.

session.py          a client session, whatever its transport
call.py             one request of a client session
subscription.py     a client session's change notifications
task_methods.py     a client session's tasks
event_stream.py     the event stream
streamable_http.py  the Streamable HTTP transport
session_store.py    that transport's live client sessions
session_ids.py      their ids, and the list of those that are revoked
channel.py          a client session that lasts as long as its channel
sse.py              the HTTP+SSE transport
"""
