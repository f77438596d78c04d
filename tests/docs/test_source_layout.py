"""The source stays easy to find one's way in, and docs/architecture.md stays true of it."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = {path: ast.parse(path.read_text()) for path in (ROOT / "bridge").rglob("*.py")}
FOLDERS = {path.parent for top in ("bridge", "tests") for path in (ROOT / top).rglob("*.py")}
CLASSES = [
    node
    for tree in SOURCE.values()
    for node in tree.body
    if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
]


def test_no_folder_is_a_heap():
    assert [folder for folder in FOLDERS if len(list(folder.glob("*.py"))) > 18] == []


def test_no_two_files_differ_only_by_a_plural():
    files = {path for folder in FOLDERS for path in folder.glob("*.py")}
    assert [path for path in files if path.with_stem(path.stem + "s") in files] == []


def test_no_two_public_classes_share_a_name():
    assert [name for name, count in Counter(node.name for node in CLASSES).items() if count > 1] == []


def test_every_module_and_public_class_says_what_it_is_for():
    assert [path for path, tree in SOURCE.items() if not ast.get_docstring(tree)] == []
    assert [node.name for node in CLASSES if not ast.get_docstring(node)] == []


def test_only_the_protocol_package_names_a_revision_in_code():
    """The demo plays a client and a server, which do have revisions of their own."""
    dated = [
        path.relative_to(ROOT)
        for path, tree in SOURCE.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and re.fullmatch(r"20\d\d-\d\d-\d\d", str(node.value))
    ]
    assert {path.parent.name for path in dated} == {"protocol", "demo"}


def test_each_file_and_class_that_the_architecture_names_exists():
    named = re.findall(r"`([\w./]+)`", (ROOT / "docs/architecture.md").read_text())
    paths = [name for name in named if "/" in name]
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "bridge" / path).exists())] == []
    classes = {name.partition(".")[0] for name in named if re.match("[A-Z][a-z]", name)}
    assert classes - {node.name for node in CLASSES} == set()
