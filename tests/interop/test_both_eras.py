"""Stock servers that speak both eras, whose tools work in only one, with official clients of each era."""

import itertools
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.interop.peers.clients import User, player, text, tool
from tests.interop.peers.listening import listening
from tests.support.real import cache
from tests.support.real.stdio import launch_command

PEERS = Path(__file__).parent / "peers"
ANSWERS = {
    "plain": "plain",
    "requests_form": "ada",
    "requests_url": "accept",
    "requests_sample": "ada on tea",
    "requests_roots": "file:///project",
    "catches_form": "ada",
    "raises_url": "visit https://login.example/",
    "returns_form": "ada",
    "resolves_forms": "ada",
}
REQUESTING = {name for name in ANSWERS if name.startswith(("requests_", "catches_"))}
ANY_ERA_IN_PYTHON = {"plain", "raises_url", "resolves_forms"}
PYTHON = {"legacy": ANY_ERA_IN_PYTHON | REQUESTING, "modern": ANY_ERA_IN_PYTHON | {"returns_form"}}
# The tools that work with no bridge, by the server's SDK and transport and the client's era.
WORKING = {
    ("python", "stdio"): PYTHON,
    ("python", "http"): PYTHON,
    # This SDK turns a returned question into a request for a legacy client...
    ("typescript", "stdio"): {
        "legacy": {"plain", "raises_url", "returns_form", *REQUESTING},
        "modern": {"plain", "returns_form"},
    },
    # ...but over HTTP it keeps no legacy sessions, and so can send no requests.
    ("typescript", "http"): {"legacy": {"plain", "raises_url"}, "modern": {"plain", "returns_form"}},
}
# Tools that are never called. The first has no counterpart, and the others wait for a timeout.
LEFT_OUT = {
    ("typescript", "stdio"): {"resolves_forms"},
    ("typescript", "http"): {"resolves_forms", "requests_sample", "requests_roots"},
}
COMMANDS = pytest.mark.parametrize(
    "stock", [("python", "stdio"), ("typescript", "stdio")], indirect=True, ids="-".join
)


class Stock:
    """A server, and the visits of clients from the other SDK."""

    def __init__(self, sdk, over, journal):
        self.journal, self.working = journal, WORKING[sdk, over]
        self.tools = [name for name in ANSWERS if name not in LEFT_OUT.get((sdk, over), ())]
        self.play = player("typescript" if sdk == "python" else "python")
        self.numbers = itertools.count()
        if sdk == "python":
            program = [sys.executable, PEERS / "python/both_server.py"]
        else:
            program = [cache.node(), PEERS / "typescript/both_server.mjs"]
        self.target = list(map(str, [*program, over, journal]))

    @property
    def flags(self):
        if isinstance(self.target, str):
            return ["--url", self.target]
        return ["--roots", "client", "--", *self.target]

    def usable(self, era):
        """The tools that a bridge can serve to a client of this era: those that work in either.

        It would turn a raised URL into a question for a modern client, and `raises_url` never stops raising.
        """
        other = self.working["legacy"] - {"raises_url"} if era == "modern" else self.working["modern"]
        return [name for name in self.tools if name in self.working[era] | other]

    def visit(self, target, era, names):
        """Call these tools in turn. Give the results, having checked that each body began exactly once."""
        self.journal.write_text("")
        calls = [f"{name}-{next(self.numbers)}" for name in names]
        steps = [tool(name, call=call) for name, call in zip(names, calls, strict=True)]
        [report] = self.play(target, User(steps, roots=["file:///project"], era=era))
        assert self.journal.read_text().split() == calls, report["results"]
        return list(zip(names, report["results"], strict=True))


@pytest.fixture(scope="module", params=WORKING, ids="-".join)
def stock(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("stock")
    server = Stock(*request.param, home / "journal")
    with ExitStack() as stack:
        if "http" in request.param:
            server.target = stack.enter_context(listening(home / "server.log", *server.target))
        yield server


def works(name, result):
    error = result.get("error", {})
    if error.get("code") == -32042:
        return ANSWERS[name] == f"visit {error['data']['elicitations'][0]['url']}"
    return not error and not result.get("isError") and text(result) == ANSWERS[name]


def failures(results):
    return {name: result for name, result in results if not works(name, result)}


def check_each_tool_twice(stock, target, era, setting):
    names = stock.usable(era)
    results = stock.visit(target, era, names * 2)

    # `auto` speaks the modern era first, so there a tool that works in that era never fails.
    certain = stock.working[era if setting == "client" else "modern"]
    for name, result in failures(results[: len(names)]).items():
        assert name not in certain, result
        if name == "catches_form":
            assert text(result).startswith("Could not ask")  # A tool's own answer is passed on.
        else:
            assert result["error"]["data"]["reason"] == "wrong_era", result
            assert "next" in result["error"]["message"]
    assert failures(results[len(names) :]) == {}


def test_with_no_bridge_some_tools_work_in_only_one_era(stock, client_era):
    results = stock.visit(stock.target, client_era, stock.tools)

    assert set(failures(results)) == set(stock.tools) - stock.working[client_era]


@pytest.mark.parametrize("setting", ["client", "auto"])
def test_every_tool_works_by_its_second_call_and_goes_on_working(stock, serve, setting):
    url = serve("--era", setting, *stock.flags).url

    check_each_tool_twice(stock, url, "legacy", setting)
    check_each_tool_twice(stock, url, "modern", setting)

    assert failures(stock.visit(url, "legacy", stock.usable("legacy"))) == {}


@COMMANDS
def test_under_stdio_with_era_client_all_that_works_with_no_bridge_works_at_once(stock, client_era):
    command = launch_command("--era", "client", *stock.flags)

    assert failures(stock.visit(command, client_era, sorted(stock.working[client_era]))) == {}


@COMMANDS
def test_under_stdio_a_process_that_holds_no_state_moves_after_one_failure(stock):
    results = stock.visit(launch_command(*stock.flags), "legacy", ["requests_form", "requests_form", "plain"])

    assert [works(*each) for each in results] == [False, True, True]


@COMMANDS
def test_under_stdio_a_process_that_may_hold_state_moves_at_the_next_launch(stock):
    command = launch_command(*stock.flags)

    failed = failures(stock.visit(command, "legacy", ["plain", "requests_form"]))

    assert list(failed) == ["requests_form"]
    assert 'era = "legacy"' in failed["requests_form"]["error"]["message"]
    assert failures(stock.visit(command, "legacy", ["plain", *sorted(REQUESTING)])) == {}


@pytest.mark.parametrize("stock", [("typescript", "http")], indirect=True, ids="-".join)
@pytest.mark.parametrize("setting", ["client", "auto"])
def test_a_tool_that_works_in_no_era_runs_once_a_call_and_harms_no_other(stock, serve, setting, client_era):
    url = serve("--era", setting, *stock.flags).url

    results = stock.visit(url, client_era, ["requests_form", "plain"] * 3)

    assert [works(*each) for each in results] == [False, True] * 3
