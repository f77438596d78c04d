"""Puts the page together from its templates, style and script."""

import base64
import hashlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import trio
from jinja2 import DictLoader, Environment, StrictUndefined
from markupsafe import Markup
from msgspec import structs

from bridge.admin import humanize
from bridge.admin.chart import Chart, axis_of, chart_of, total_of
from bridge.admin.page.addresses import Addresses
from bridge.admin.page.advice import remedies_for
from bridge.admin.page.listings import listed_clients, recent_errors
from bridge.admin.page.triage import Triage, triage
from bridge.admin.report import Report, ServerReport, combined
from bridge.admin.status import ServerStatus, Status, totals_of

_FEW_SERVERS = 6  # with more, the lists on the cards start folded


def _read(pattern: str) -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob(pattern))}


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _as_text(value: object) -> object:
    """Jinja passes every value through this before it escapes it. `Markup` is what a template has made."""
    return value if isinstance(value, Markup) else humanize.plain(value)


# All are read on import, since an upgrade replaces the files while this version still runs.
_TEMPLATES = _read("templates/*.html")
_STYLE = "".join(_read("assets/*.css").values())
_SCRIPT = "".join(_read("assets/*.js").values())  # as one module, which refresh.js starts
_ASSETS = {
    "style": Markup(_STYLE),
    "script": Markup(_SCRIPT),
    "digest": _digest(_STYLE + _SCRIPT + "".join(_TEMPLATES.values())),
}
CONTENT_POLICY = (
    f"default-src 'none'; style-src '{_digest(_STYLE)}'; script-src '{_digest(_SCRIPT)}'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)

_JINJA = Environment(
    loader=DictLoader(_TEMPLATES),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.globals["humanize"] = humanize
_JINJA.filters["number"] = "{:,}".format


class _Card(NamedTuple):
    server: ServerStatus
    report: ServerReport
    triage: Triage
    chart: Chart
    has_calls: bool


async def render_page(status: Status, own: Report, addresses: Addresses) -> str:
    """`own` is this process's report, which has no verdicts yet.

    An open page asks every few seconds, on the event loop that serves the calls. So this takes one server at
    a time, and lets other tasks run in between.
    """
    now = own.now
    axis = axis_of(min((each.usage.since for each in own.servers), default=now), now)
    shared = {"now": now, "addresses": addresses, "is_many": len(own.servers) > _FEW_SERVERS}
    cards, html = [], {}
    for server, unjudged in zip(status.servers, own.servers, strict=True):
        await trio.lowlevel.checkpoint()
        [report] = combined([structs.replace(own, servers=[unjudged])]).servers
        usage = report.usage
        card = _Card(
            server,
            report,
            triage(server, report, now),
            chart_of(usage, axis),
            bool(usage.clients or usage.errors),
        )
        cards.append(card)
        html[server.name] = Markup(
            _JINJA.get_template("card.html").render(
                shared | card._asdict(),
                remedies=remedies_for(server),
                clients=listed_clients(report, now),
                errors=recent_errors(report, now),
            )
        )
    await trio.lowlevel.checkpoint()
    return _JINJA.get_template("page.html").render(
        shared,
        assets=_ASSETS,
        status=status,
        totals=totals_of(status.servers),
        verdicts=Counter(card.report.verdict.state for card in cards if card.report.verdict),
        cards={card.server.name: card for card in sorted(cards, key=lambda card: card.triage.severity)},
        html=html,
        chart=total_of([card.chart for card in cards], axis),
    )
