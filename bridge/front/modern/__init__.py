"""The front for modern clients, which serves each request by itself.

When a legacy server asks a question, the request ends with `input_required`, and the call stays parked until
a retry brings the answers. A *round* is one such result and its retry. An *outbox* holds the notifications
that are on their way to a client, ahead of one request's response.

handler.py        serves one request
parked_call.py    one call and its rounds
parking.py        finds a parked call by its `requestState`
request_state.py  that token
outbox.py         the outbox
response.py       the response that ends a request
listen.py         `subscriptions/listen`
task_methods.py   `tasks/get`, `tasks/update` and `tasks/cancel`
handles.py        `sessions = "handles"`
"""
