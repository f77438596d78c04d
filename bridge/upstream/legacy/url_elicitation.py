"""Error -32042, with which a 2025-11-25 server refuses a call until the user has visited a URL.

The modern era has no such error, so the URLs are put to the client as questions and the call is sent
again, which is what the server asked for.
"""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Raw, structs

from bridge.core import limits
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import URL_ELICITATION_REQUIRED, Reply
from bridge.protocol.questions import Question, required_elicitations
from bridge.protocol.raw_json import read
from bridge.upstream.pool.lease import Lease

_COMPLETION_WAIT = 20
_MAX_ROUNDS = 3


async def resolve(
    completions: dict[str, trio.Event],
    server_info: Raw,
    lease: Lease,
    method: str,
    refusal: Reply,
    send: Callable[[], Awaitable[Reply]],
) -> Reply:
    """Ask the client to open the URLs in `refusal`, and `send` the call again.

    `completions` is where the upstream session looks up an elicitation that the server says is complete.
    """
    expected: list[str] = []

    def expect(reply: Reply) -> list[trio.Event]:
        ids = [read(question.params, "elicitationId", str) or "" for question in _listed(reply)]
        expected.extend(ids)
        return [completions.setdefault(id, trio.Event()) for id in ids]

    try:
        for _ in range(_MAX_ROUNDS):
            if not _listed(refusal):
                return refusal
            first = expect(refusal)
            questions = [structs.replace(each, server_info=server_info) for each in _listed(refusal)]
            if not await _all_accepted(lease, questions):
                return _failure(method, "The user did not agree to open the URL that this call needs.")
            refusal = await send()
            if _listed(refusal):
                # Accepting only opens the browser. The user may still be busy there.
                with trio.move_on_after(_COMPLETION_WAIT):
                    await _either(first, expect(refusal))
                refusal = await send()
    finally:
        for id in expected:
            completions.pop(id, None)
    if _listed(refusal):
        return _failure(method, "The step at the URL was not completed. Complete it, then call again.")
    return refusal


def _listed(reply: Reply) -> list[Question]:
    if reply.code != URL_ELICITATION_REQUIRED:
        return []
    return required_elicitations(reply)[: limits.ELICITATION_URLS]


async def _all_accepted(lease: Lease, questions: list[Question]) -> bool:
    actions = []

    async def ask(question: Question) -> None:
        actions.append(read((await lease.ask(question)).body, "action", str))

    async with trio.open_nursery() as nursery:
        for question in questions:
            nursery.start_soon(ask, question)
    return all(action == "accept" for action in actions)


async def _either(*groups: list[trio.Event]) -> None:
    """Wait until all the events of any one group are set."""

    async def wait(group: list[trio.Event]) -> None:
        for event in group:
            await event.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for group in groups:
            nursery.start_soon(wait, group)


def _failure(method: str, text: str) -> Reply:
    if method == "tools/call":
        return jsonrpc.result(content=[{"type": "text", "text": text}], isError=True)
    return jsonrpc.error(jsonrpc.INTERNAL_ERROR, text)
