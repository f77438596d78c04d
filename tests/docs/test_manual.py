"""The manual says what is so."""

import re
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from bridge.config.decode import keys_of
from bridge.core import settings
from bridge.core.errors import Reason
from tests.support.real.daemon import run

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
EXAMPLES = [
    pytest.param(example, id=f"{path.parent.name}-{path.stem}-{number}")
    for path, text in PAGES.items()
    for number, example in enumerate(re.findall(r"```toml\n(.*?)```", text, re.DOTALL))
]
TABLES = settings.Table.__subclasses__()


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_loads(tmp_path, example):
    for name in ["secret", "secrets_replicas", *re.findall(r"\$\{file:(.*?)\}", example)]:
        (tmp_path / name).write_text("s" * 32)
    env = dict.fromkeys(re.findall(r"\$\{(\w+)\}", example), "8761") | {
        "CREDENTIALS_DIRECTORY": str(tmp_path),
        "NODE": "a",
    }
    server = "" if "servers" in tomllib.loads(example) else '[servers.a]\ncommand = "sh"'
    if rollout := re.match(r"\[(servers\.\w+)\.next\]", example):  # it is to be added to a server's table
        example = f'[{rollout[1]}]\ncommand = "sh"\n{example}'
    (path := tmp_path / "bridge.toml").write_text(example + server)
    done = run("check", "--offline", "--config", path, env=env)
    assert done.stdout.startswith("The configuration is valid."), done.stderr


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.__name__)
def test_every_key_is_documented(table):
    text = "".join(PAGES.values())
    assert [key for key in keys_of(table) if not re.search(rf"`(\w+\.)?{key}`|\b{key} = ", text)] == []


def test_every_error_reason_has_its_row():
    assert [
        reason
        for reason in get_args(Reason)
        if f"| `{reason}` |" not in PAGES[ROOT / "docs/reference/errors.md"]
    ] == []


async def test_every_metric_of_the_bridges_own_is_documented(site):
    site.add("a")
    await site.start().client("a").call()
    names = {re.sub(r"(_bucket|_count|_sum)?\{.*", "", name) for name in await site.metrics() if "{" in name}
    assert [name for name in names if f"`{name}`" not in PAGES[ROOT / "docs/reference/telemetry.md"]] == []


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
            page = (path.parent / target).resolve() if target else path
            assert page.exists(), (path, target)
            headings = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.MULTILINE)
            assert anchor in [
                "",
                *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings),
            ], (path, anchor)
    pages = [str(path.relative_to(ROOT)) for path in PAGES]
    assert [page for page in pages if f"({page})" not in PAGES[ROOT / "README.md"]] == ["README.md"]


@pytest.mark.parametrize(
    "words", [("1.9.0", "--era legacy"), ("TypeScript SDK", "60 s")], ids=["probe", "question"]
)
def test_the_manual_names_what_the_bridge_cannot_cure(words):
    paragraphs = [paragraph for text in PAGES.values() for paragraph in text.split("\n\n")]
    assert any(all(word in paragraph for word in words) for paragraph in paragraphs)


@pytest.mark.parametrize("page", ["README.md", "docs/reference/configuration.md"])
def test_the_manual_says_that_the_command_is_the_interface_and_the_modules_are_not(page):
    text = " ".join(PAGES[ROOT / page].split())
    assert "command is the interface" in text
    assert "The Python modules are not" in text
