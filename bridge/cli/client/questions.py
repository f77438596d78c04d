"""Puts a server's questions to the person: a form, a URL to visit, a model's reply to play, or roots."""

import os
import shlex
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from bridge.cli import terminal
from bridge.cli.client.console import Console, NoAnswer
from bridge.cli.client.content import block_text
from bridge.cli.client.forms import ask_until_good, fill_in, yes_or_no
from bridge.cli.client.values import BadValue
from bridge.config import validate
from bridge.core.errors import ConfigError
from bridge.protocol import jsonrpc
from bridge.protocol.capabilities import URL
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.questions import ELICIT, SAMPLE, Question
from bridge.protocol.raw_json import Fields, member, read, value_of

_REJECTED = -1  # the code for a request that the user refused (client/sampling, "Error Handling")


class Interview:
    """The questions of one call."""

    def __init__(self, console: Console, server: str) -> None:
        self._console = console
        self._server = terminal.plain(server)
        self._opened: set[str] = set()

    async def ask(self, question: Question) -> Reply:
        ask = {ELICIT: self._form, SAMPLE: self._sample}.get(question.method, self._roots)
        async with self._console.conversation():
            try:
                return await (self._visit if question.needs == URL else ask)(question.params)
            except NoAnswer as refusal:
                if question.method == ELICIT:
                    return jsonrpc.result(action=refusal.action)
                return jsonrpc.error(_REJECTED, "The user gave no answer.")

    def _introduce(self, what: str) -> None:
        self._console.say(f"\n{self._server} {what}")

    async def _form(self, params: Fields) -> Reply:
        self._introduce(f"asks: {read(params, 'message', str) or ''}")
        if self._console.is_terminal:
            self._console.say("(To give no answer, type :decline or :cancel.)")
        content = await fill_in(self._console, value_of(params.get("requestedSchema")))
        return jsonrpc.result(action="accept", content=content)

    async def _visit(self, params: Fields) -> Reply:
        """See client/elicitation, "Safe URL Handling"."""
        from bridge.cli.sign_in.browser import open_page  # it needs an HTTP client

        url, say = read(params, "url", str) or "", self._console.say
        if url in self._opened:
            self._introduce("is still waiting for you at that page.")
            await self._console.ask("Press Enter when you have finished there, or type :cancel.")
            return jsonrpc.result(action="accept")
        self._introduce(f"asks you to open a page: {read(params, 'message', str) or ''}")
        say(f"  {terminal.plain(url)}")
        if (host := _host_of(url)) is None:
            say("That is not a plain http or https address, so it is declined.")
            raise NoAnswer("decline")
        if "xn--" in host:
            say("Its host has letters that are not ASCII, and may only look like one that you know.")
        prompt = f"Open this page of {host} in your browser? [y/N]"
        if not await ask_until_good(self._console, prompt, partial(yes_or_no, default=False)):
            raise NoAnswer("decline")
        self._opened.add(url)
        open_page(url)
        say("If no browser has opened, go there yourself.")
        return jsonrpc.result(action="accept")

    async def _sample(self, params: Fields) -> Reply:
        self._introduce("asks for a model's reply to this:")
        if system := read(params, "systemPrompt", str):
            self._console.say(f"  system: {system}")
        for message in read(params, "messages", list[Fields]) or []:
            for block in read(message, "content", list[Fields]) or [member(message, "content")]:
                self._console.say(f"  {read(message, 'role', str)}: {block_text(block)}")
        if not (text := await self._console.ask("Your reply (empty to decline):")).strip():
            raise NoAnswer("decline")
        content = {"type": "text", "text": text}
        return jsonrpc.result(role="assistant", content=content, model="human", stopReason="endTurn")

    async def _roots(self, params: Fields) -> Reply:
        self._introduce("asks which directories it may work in. --roots would answer this for you.")
        take = _roots_in if self._console.is_terminal else self._piped_roots_in
        return jsonrpc.result(
            roots=await ask_until_good(self._console, "Directories (empty for none):", take)
        )

    def _piped_roots_in(self, line: str) -> list[dict[str, str]]:
        """A server may ask for roots as it starts, which must not use up another question's answer."""
        try:
            return _roots_in(line)
        except BadValue:
            self._console.put_back(line)
            self._console.say("The next line of input names no directories, so the server is given none.")
            return []


def _host_of(url: str) -> str | None:
    """The host that a browser would go to, in ASCII. None if that is in doubt, or it is no web page."""
    try:
        validate.url("url", url)
    except ConfigError:
        return None
    parts = urlsplit(url)
    # To a browser a backslash ends the host, and a percent sign in it stands for another character.
    if "\\" in parts.netloc or "%" in (host := parts.hostname or ""):
        return None
    return host.encode("idna").decode()


def _roots_in(line: str) -> list[dict[str, str]]:
    try:
        words = [line] if os.path.isdir(line) else shlex.split(line)  # noqa: PTH112 (which never raises)
    except ValueError as cause:
        raise BadValue(f"{cause}.") from None
    return list(map(_root, words))


def _root(word: str) -> dict[str, str]:
    if word.startswith("file://"):
        return {"uri": word}
    if not os.path.isdir(expanded := os.path.expanduser(word)):  # noqa: PTH111, PTH112 (which never raise)
        raise BadValue(f"{word[:200]!r} is not a directory here. For another machine's, give a file:// URI.")
    path = Path(expanded).resolve()
    return {"uri": path.as_uri(), "name": terminal.plain(path.name or "/")}
