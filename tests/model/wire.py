"""Messages as the model's peers read and write them, with every digit of a number kept."""

from decimal import Decimal

import msgspec

encode = msgspec.json.Encoder(decimal_format="number").encode
decode = msgspec.json.Decoder(float_hook=Decimal).decode

MODERN = "2026-07-28"
VERSION = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
REQUEST = "example.com/request"  # In `_meta`, it tells which request of a modern client a server was sent.

TOOLS = {"silent": 0, "seldom": 0.3, "curious": 1}  # with the chance that a call asks
CALLS = ("tools/call", "tools/call", "tools/call", "prompts/get")
NOT_INITIALIZED = {"code": -32600, "message": "initialize is required"}


def unknown_fields(mark):
    """Members that no revision defines, which must arrive as they were sent."""
    return {
        "x-future": {"mark": mark, "nothing": None, "exact": Decimal("0.12345678901234567890123456789")},
        "_meta": {"example.com/mark": mark},
    }


def is_intact(received, sent):
    """Whether all that was sent arrived. The bridge may add members, to `_meta` as well."""
    return all(
        value.items() <= received.get(key, {}).items() if key == "_meta" else received.get(key) == value
        for key, value in sent.items()
    )


def mark_of(holder):
    return holder.get("x-future", {}).get("mark")


def reason_of(reply):
    return reply.get("error", {}).get("data", {}).get("reason")


def question_of(kind, mark):
    """The method and parameters of a question."""
    if kind == "elicitation":
        form = {"message": "Go on?", "requestedSchema": {"type": "object", "properties": {}}}
        return "elicitation/create", form | unknown_fields(mark)
    return "sampling/createMessage", {"messages": [], "maxTokens": 1} | unknown_fields(mark)


def answer_to(method, mark, rng):
    if method == "elicitation/create":
        return {"action": rng.choice(["accept", "decline"]), "content": {}} | unknown_fields(mark)
    return {"role": "assistant", "content": {"type": "text"}, "model": "m"} | unknown_fields(mark)
