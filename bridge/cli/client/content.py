"""A tool's result or a sampling message, as text for a terminal. What is not text is summarised."""

from bridge.admin.humanize import plural
from bridge.cli import terminal
from bridge.protocol.raw_json import NULL, Fields, member, read


def result_text(result: Fields) -> str:
    """Each block on lines of its own, and the structured content if no text says it."""
    blocks = read(result, "content", list[Fields])
    if blocks is None and result.get("content", NULL) != NULL:  # it is malformed, which must not be hidden
        return f"{terminal.as_json(result)}\n"
    blocks = blocks or []
    texts = list(map(block_text, blocks))
    has_text = any(read(block, "text", str) for block in blocks)
    if not has_text and result.get("structuredContent", NULL) != NULL:
        texts.append(terminal.as_json(result["structuredContent"]))
    return "".join(text if text.endswith("\n") else f"{text}\n" for text in texts)


def block_text(block: Fields) -> str:
    kind = read(block, "type", str) or "content"
    if kind == "text":
        return terminal.prose(read(block, "text", str) or "")
    inner = member(block, "resource") or block
    facts = [fact for key in ("name", "uri", "mimeType") if (fact := read(inner, key, str))]
    if encoded := read(inner, "data", str) or read(inner, "blob", str):
        facts.append(plural(len(encoded.rstrip("=")) * 3 // 4, "byte"))
    summary = terminal.plain(f"[{kind}: {', '.join(facts)}]" if facts else f"[{kind}]")
    text = read(inner, "text", str)
    return f"{summary}\n{terminal.prose(text)}" if text else summary
