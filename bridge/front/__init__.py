"""The side that faces clients.

The modern front serves each request by itself. When the server asks a question, the call is *parked*:
the request ends with `input_required`, and the call goes on running until a retry brings the answers.
A *round* is one such result and its retry. An *outbox* holds what is on its way to one client.

The legacy front holds *sessions*. It puts questions to its client as requests, and so parks nothing. An
*event stream* carries messages to a legacy client, and can be resumed.
"""
