"""The three questions that a server can ask: what each needs, and what answers it."""

import re
from typing import Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from bridge.protocol.capabilities import FORM, ROOTS, SAMPLING, SAMPLING_TOOLS
from bridge.protocol.jsonrpc import INTERNAL_ERROR, Reply, body_of, error, result
from bridge.protocol.raw_json import (
    MOST_VALUES,
    SHORT,
    UNREADABLE,
    Fields,
    TooManyValues,
    as_object,
    member,
    read,
    with_meta,
    without,
)
from bridge.protocol.revisions import RELATED_TASK

ELICIT = "elicitation/create"
SAMPLE = "sampling/createMessage"
LIST_ROOTS = "roots/list"

_VALUES_A_QUESTION = 10  # what a question is counted as, besides its params
_is_filled_array = re.compile(rb"\[\s*+[^\]]").match
_is_filled_object = re.compile(rb"\{\s*+[^}]").match


class Question(Struct, frozen=True):
    """A server's request to its client, without an id, so that it can be put in the form of either era."""

    method: str
    params: Fields = {}
    server_info: Raw | UnsetType = UNSET  # of the legacy server that asks; it is left out of `inputRequests`

    @property
    def needs(self) -> str:
        """The ability that a client must have declared."""
        if self.method == ELICIT:
            mode = read(self.params, "mode", str)
            return f"elicitation.{mode}" if mode else FORM
        if self.method == SAMPLE:
            tools, choice = self.params.get("tools", b""), self.params.get("toolChoice", b"")
            with_tools = _is_filled_array(tools) or _is_filled_object(choice)
            return SAMPLING_TOOLS if with_tools else SAMPLING
        return ROOTS if self.method == LIST_ROOTS else self.method


# The least that a client's answer to each question must contain.


class _Object(Struct):
    """Any object. Its members are skipped."""


class _Elicited(Struct):
    action: Literal["accept", "decline", "cancel"]
    content: _Object | None = None


class _Block(Struct):
    type: str


class _Sampled(Struct):
    role: Literal["user", "assistant"]
    content: _Block | list[_Block]
    model: str


class _Root(Struct):
    uri: str


class _Roots(Struct):
    roots: list[_Root]


ANSWERS: dict[str, type[Struct]] = {ELICIT: _Elicited, SAMPLE: _Sampled, LIST_ROOTS: _Roots}


def fault_in_answer(question: Question, answer: Raw) -> str | None:
    """What is wrong with the shape of an answer, if anything. The server judges its content."""
    try:
        if len(answer) > SHORT:  # so that neither this nor a later reader builds too many values
            body = body_of(answer)
            for key in "content", "roots":
                read(body, key, list[Raw])
        msgspec.json.decode(answer, type=ANSWERS[question.method])
    except TooManyValues:
        return "it has too many values"
    except UNREADABLE as cause:
        return str(cause)
    return None


def unanswered(question: Question, why: str) -> Reply:
    """What the server is told when no answer will come."""
    return result(action="cancel") if question.method == ELICIT else error(INTERNAL_ERROR, why)


def for_modern_client(question: Question) -> Question:
    """A question as an entry of `inputRequests`, without the fields that refer to the upstream session."""
    meta = without(member(question.params, "_meta"), RELATED_TASK, "progressToken")
    return Question(question.method, with_meta(without(question.params, "elicitationId", "task"), meta))


def is_input_required(reply: Reply) -> bool:
    return not reply.failed and read(reply.body, "resultType", str) == "input_required"


def input_requests(reply: Reply) -> dict[str, Question]:
    """The questions of an `input_required` result. Raises ValueError if one is not a question."""
    questions, room = {}, MOST_VALUES
    for key, value in member(reply.body, "inputRequests").items():
        entry = as_object(value) or {}
        if (method := read(entry, "method", str)) is None or method not in ANSWERS:
            raise ValueError(key)
        questions[key] = question = Question(method, body_of(entry.get("params", Raw())))
        if (room := room - _VALUES_A_QUESTION - len(question.params)) < 0:
            raise TooManyValues
    return questions


def required_elicitations(refusal: Reply) -> list[Question]:
    """The URL elicitations that a -32042 error lists."""
    listed = read(member(refusal.body, "data"), "elicitations", list[Fields]) or []
    return [
        Question(ELICIT, params | {"mode": Raw(b'"url"')}) for params in listed if read(params, "url", str)
    ]
