"""Tells what passed through the demo's bridges. Only the narration is written in advance."""

import json
import os
import shutil
import sys
import textwrap
from typing import Any, Literal, NamedTuple

from bridge.core.taps import SeenMessage
from bridge.protocol.revisions import PROTOCOL_VERSION

Party = Literal["client", "server"]
Kind = Literal["setup", "call", "question", "input_required", "answer", "retry", "result", "error"]
# What to say before the first message of a kind between the bridge and a party
Narration = dict[tuple[Party, Kind], str]

_WIDTH = 100
_BOLD, _COLOURS = "1", {"client": "36", "server": "33"}  # ANSI codes: bold, cyan and yellow
_LANES = {"client": "  client {} bridge          ", "server": "            bridge {} server"}


class Passage(NamedTuple):
    """A message between the bridge and a party."""

    party: Party
    is_rightward: bool  # on its way from the client to the server
    message: dict[str, Any]

    @classmethod
    def of(cls, seen: SeenMessage) -> "Passage":
        return cls(seen.wire.party, seen.is_sent == (seen.wire.party == "server"), json.loads(seen.text))

    @property
    def body(self) -> dict[str, Any]:
        return next((self.message[key] for key in ("params", "result", "error") if key in self.message), {})

    @property
    def kind(self) -> Kind:
        method, body = self.message.get("method"), self.body
        if "error" in self.message:
            return "error"
        if method == "tools/call":
            return "retry" if "inputResponses" in body else "call"
        if method == "elicitation/create":
            return "question"
        if "inputRequests" in body:
            return "input_required"
        if "action" in body:
            return "answer"
        return "result" if "content" in body else "setup"


def revision_of(party: Party, passages: list[Passage]) -> str:
    """The last revision that was named on a party's side, which is the one agreed on."""
    bodies = (passage.body for passage in reversed(passages) if passage.party == party)
    named = (body.get("protocolVersion") or body.get("_meta", {}).get(PROTOCOL_VERSION) for body in bodies)
    return next(filter(None, named), "no revision")


class Storyteller:
    """Prints narration, and under it the messages: the gist of each, or with `is_verbatim` its JSON."""

    def __init__(self, is_verbatim: bool) -> None:
        self._is_verbatim = is_verbatim
        self._has_colours = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._width = max(60, min(shutil.get_terminal_size((_WIDTH, 24)).columns, _WIDTH))

    def say(self, text: str) -> None:
        print(textwrap.fill(text, self._width), flush=True)

    def tell(self, title: str, narration: Narration, passages: list[Passage]) -> None:
        print("\n" + self._paint(_BOLD, textwrap.fill(title, self._width)))
        unsaid, introduced = dict(narration), set()
        for passage in passages:
            if text := unsaid.pop((passage.party, passage.kind), None):
                print()
                self.say(text)
            arrow = "->" if passage.is_rightward else "<-"
            if self._is_verbatim:
                self._show(passage.party, arrow, _verbatim(passage))
            elif passage.kind != "setup":
                self._show(passage.party, arrow, _gist(passage))
            elif passage.party not in introduced:  # the first request stands for all of the setup
                introduced.add(passage.party)
                self._show(passage.party, "<>", f"{passage.message.get('method')}, and its reply")

    def _show(self, party: Party, arrow: str, text: str) -> None:
        lane = _LANES[party].format(arrow)
        margin = len(lane) + 2
        lines = textwrap.wrap(text, self._width - margin, break_on_hyphens=False)
        print(self._paint(_COLOURS[party], lane) + "  " + ("\n" + " " * margin).join(lines), flush=True)

    def _paint(self, colour: str, text: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self._has_colours else text


def _verbatim(passage: Passage) -> str:
    text = json.dumps({key: value for key, value in passage.message.items() if key != "jsonrpc"})
    if state := passage.body.get("requestState"):
        text = text.replace(state, state[:12] + "...")
    return text.replace("io.modelcontextprotocol/", ".../")


def _gist(passage: Passage) -> str:
    body = passage.body
    name = passage.message.get("method") or passage.kind
    match passage.kind:
        case "call":
            detail = body["name"]
        case "retry":
            [answer] = body["inputResponses"].values()
            detail = f"{body['name']}, answer {json.dumps(answer['content'])}"
        case "input_required":
            [question] = body["inputRequests"].values()
            detail = json.dumps(question["params"]["message"])
        case "answer":
            detail = json.dumps(body["content"])
        case "result":
            detail = json.dumps(body["content"][0]["text"])
        case _:  # a question or an error
            detail = json.dumps(body["message"])
    state = f", requestState {body['requestState'][:6]}..." if "requestState" in body else ""
    return f"{name} {detail}{state}"
