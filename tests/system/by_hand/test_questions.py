"""`call`, when the server asks: through a pipe, and at a real terminal."""

import json
import os
import select
import signal

import pytest

from tests.support.real.daemon import alive, wait_for

TEXT = {"type": "string"}
TITLED = [{"const": "#f00", "title": "Red"}, {"const": "#0f0", "title": "Green"}]
ROOTS = ["ask", "roots/list"]
HELLO = {"role": "user", "content": {"type": "text", "text": "Hello\x1b"}}
SAMPLE = ["ask", "sampling/createMessage", {"messages": [HELLO], "maxTokens": 9}]


def form(required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return ["ask", "elicitation/create", {"message": "Tell\x1b me", "requestedSchema": schema}]


def visit(url):
    return ["ask", "elicitation/create", {"mode": "url", "message": "Pay", "url": url, "elicitationId": "1"}]


def accepted(**content):
    return {"action": "accept", "content": content}


NAME = form(["name"], name=TEXT)


def test_each_kind_of_question_is_answered_by_a_line(hand, era, over, tmp_path):
    typed = f"Ada\n:decline\nHi\n{tmp_path}\n:cancel\nlast"
    script = [NAME, NAME, SAMPLE, ROOTS, NAME, NAME, NAME]
    answers, shown = hand(era=era, over=over).answer(typed, *script)
    assert answers == [
        accepted(name="Ada"),
        {"action": "decline"},
        {
            "role": "assistant",
            "content": {"type": "text", "text": "Hi"},
            "model": "human",
            "stopReason": "endTurn",
        },
        {"roots": [{"uri": tmp_path.as_uri(), "name": tmp_path.name}]},
        {"action": "cancel"},
        accepted(name="last"),
        {"action": "cancel"},  # the input has ended
    ]
    assert ("asks: Tell\\x1b me" in shown, "user: Hello\\x1b" in shown) == (True, True)


def test_a_form_is_typed_field_by_field_and_a_bad_value_is_asked_again(hand):
    fields = {
        "zip": (TEXT | {"minLength": 5}, ["", "012", "01234"], "01234"),
        "age": ({"type": "integer", "maximum": 150}, ["old", "151", " 36 "], 36),
        "ok": ({"type": "boolean"}, ["perhaps", "Y"], True),
        "day": (TEXT | {"format": "date"}, ["2026-02-30", "20260228", "2026-02-28"], "2026-02-28"),
        "kept": ({"type": "number", "default": 1.5}, [""], 1.5),
        "skipped": (TEXT, [""], None),
        "empty": (TEXT | {"default": "x"}, ['""'], ""),
        "digits": (TEXT | {"enum": ["2", "1"]}, ["3", "1"], "1"),
        "titled": (TEXT | {"oneOf": TITLED}, ["green"], "#0f0"),
        "named": (TEXT | {"enum": ["a", "b"], "enumNames": ["One", "Two"]}, ["Two"], "b"),
        "many": (
            {"type": "array", "items": {"enum": list("abc")}, "maxItems": 2},
            ["a,b,c", "c, 1"],
            list("ca"),
        ),
        "many_titled": ({"type": "array", "items": {"anyOf": TITLED}}, ["Red,Blue", "Red"], ["#f00"]),
    }
    typed = "".join(f"{line}\r\n" for _, lines, _ in fields.values() for line in lines)
    answers, _ = hand().answer(typed, form(["zip"], **{name: each[0] for name, each in fields.items()}))
    assert answers == [accepted(**{name: each[2] for name, each in fields.items() if each[2] is not None})]


def test_a_page_is_opened_only_with_consent_and_only_if_it_is_a_web_page(hand, browser, site):
    page = f"{site.puppet(over='http').http.url}?pay"
    browser.away.touch()
    odd = [visit("file:///etc/hostname"), visit("http://localhost\\@127.0.0.1/")]
    script = [visit(page + "=1"), visit(page + "=2"), *odd, visit(page), visit(page + "=3")]
    answers, shown = hand(era="modern").answer("n\n\ny\n", *script)
    assert [each["action"] for each in answers] == [*["decline"] * 4, "accept", "cancel"]
    assert f"  {page}\nOpen this page of 127.0.0.1 " in shown
    assert wait_for(lambda: browser.urls, "the browser") == [page]


def test_a_request_for_roots_does_not_use_up_a_piped_answer_to_a_form(hand):
    assert hand().answer("Ada\n", ROOTS, NAME)[0] == [{"roots": []}, accepted(name="Ada")]


def test_endless_bad_input_cancels_the_question(hand):
    assert hand().answer("x\n" * 10 + "5\n", form(n={"type": "integer"}))[0] == [{"action": "cancel"}]


def test_with_no_input_a_modern_call_that_needs_a_sample_fails(hand):
    done = hand(era="modern").play(SAMPLE)
    assert (done.returncode, "needs an answer to sampling/createMessage" in done.stderr) == (1, True)


def test_a_task_is_followed_through_its_question_to_its_result(hand, with_job):
    server = hand(**with_job)
    process = server.start(["status", "Brewing"], ["gate", "brewed"], NAME, tool="job")
    assert process.stderr.readline() == "task: working: Brewing\n"
    server.puppet.open("brewed")
    stdout, _ = process.communicate("Ada\n", timeout=60)
    assert (json.loads(stdout)["answers"], server.puppet.runs) == ([accepted(name="Ada")], 1)


class Terminal:
    """The person's side of a pseudo-terminal. `device` is the command's."""

    def __init__(self):
        self._own, self.device = os.openpty()
        self._unread = b""

    def expect(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._own], [], [], 30)[0], self._unread
            self._unread += os.read(self._own, 4096)
        self._unread = self._unread.partition(text.encode())[2]

    def type(self, after, keys):
        self.expect(after)
        os.write(self._own, keys.encode())

    def close(self):
        os.close(self._own)
        os.close(self.device)


@pytest.fixture
def terminal():
    yield (terminal := Terminal())
    terminal.close()


def test_at_a_terminal_answers_can_be_reviewed_and_ctrl_d_cancels_one_question(hand, era, terminal):
    script = [form(name=TEXT, age={"type": "integer"}), NAME, NAME]
    process = hand(era=era).start(*script, stdin=terminal.device, stderr=terminal.device)
    for prompt, keys in [
        ("name (string, optional): ", "Ada\n"),
        ("age (integer, optional): ", "63\n"),
        ("Send these answers?", "n\n"),
        ("name (string) [Ada]: ", "\n"),
        ("age (integer) [63]: ", "36\n"),
        ("Send these answers?", "\n"),
        ("name (string): ", "\x04"),
        ("name (string): ", "Bob\n"),
    ]:
        terminal.type(prompt, keys)
    answers = json.loads(process.communicate(timeout=60)[0])["answers"]
    assert answers == [accepted(name="Ada", age=36), {"action": "cancel"}, accepted(name="Bob")]


def test_half_an_answer_to_a_withdrawn_question_goes_to_no_other(hand, terminal):
    server = hand()
    script = [["put", *NAME[1:]], ["gate", "typed"], ["withdraw"], form(city=TEXT)]
    process = server.start(*script, stdin=terminal.device, stderr=terminal.device)
    terminal.type("name (string): ", "Ad")
    terminal.expect("Ad")
    server.puppet.open("typed")
    terminal.type("city (string, optional): ", "Rome\n")
    assert json.loads(process.communicate(timeout=60)[0])["answers"] == [accepted(city="Rome")]


def test_ctrl_c_at_a_prompt_ends_the_command(hand, era, terminal):
    server = hand(era=era)
    process = server.start(NAME, stdin=terminal.device, stderr=terminal.device)
    terminal.expect("name (string): ")
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), server.puppet.runs, any(map(alive, server.puppet.pids))) == (130, 1, False)
