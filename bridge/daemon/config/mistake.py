"""A mistake at one key. Its message never holds the value, which may be a secret."""

import json
import re

from bridge.core.errors import ConfigError

Key = tuple[str, ...]


def spelt(key: Key) -> str:
    return ".".join(part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part) for part in key)


class Mistake(ConfigError):
    def __init__(self, key: Key | str, fix: str) -> None:
        self.key = tuple(key.split(".")) if isinstance(key, str) else key
        self.fix = fix
        super().__init__(f"{spelt(self.key)}: {fix}" if self.key else fix)

    def under(self, *table: str) -> "Mistake":
        return Mistake((*table, *self.key), self.fix)
