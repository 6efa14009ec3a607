"""What git would ignore, found without git, which the folder and the machine need not have."""

import re
import string
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_TOKEN = re.compile(r"\\.?|\*+|\[[!^]?(?:\[:\w+:\]|\\.|.)(?:\[:\w+:\]|\\.|[^\]])*\]|.", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_CLASSES = {
    **{"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": r" \t", "cntrl": r"\0-\x1f\x7f", "digit": "0-9"},
    **{"graph": "!-~", "lower": "a-z", "print": " -~", "punct": re.escape(string.punctuation)},
    **{"space": r" \t\n\r", "upper": "A-Z", "xdigit": "0-9a-fA-F"},
}
_NOTHING = "(?!)"


class _Rule(NamedTuple):
    folder: Path
    pattern: re.Pattern[str]
    is_negated: bool
    only_folders: bool


@dataclass(frozen=True)
class Rules:
    rules: tuple[_Rule, ...] = ()

    def extended(self, folder: Path, name: str = ".gitignore") -> "Rules":
        if not (file := folder / name).is_file():
            return self
        # Git matches bytes, and Latin-1 has a character for each.
        lines = file.read_bytes().removeprefix(b"\xef\xbb\xbf").decode("latin-1").replace("\r\n", "\n")
        return Rules((*self.rules, *filter(None, (_rule(folder, line) for line in lines.split("\n")))))

    def ignores(self, path: Path, is_folder: bool) -> bool:
        whole = path.as_posix()
        for rule in reversed(self.rules):
            relative = whole[len(rule.folder.as_posix()) :].lstrip("/").encode(errors="surrogateescape")
            if (is_folder or not rule.only_folders) and rule.pattern.fullmatch(relative.decode("latin-1")):
                return not rule.is_negated
        return False


def inherited_rules(folder: Path, levels: int) -> Rules:
    """Those from above `folder`: up to its repository's root or, outside any, up `levels` folders."""
    line = [folder, *folder.parents]
    top = next((at for at, each in enumerate(line) if (each / ".git").exists()), min(levels, len(line) - 1))
    rules = Rules().extended(line[top], ".git/info/exclude")
    for at in range(top, 0, -1):
        rules = rules.extended(line[at])
        if rules.ignores(line[at - 1], True):  # It was asked for all the same.
            rules = Rules()
    return rules


def _rule(folder: Path, line: str) -> _Rule | None:
    if line.startswith("#"):
        return None
    tokens = _TOKEN.findall(line.removeprefix("!"))
    while tokens[-1:] == [" "]:
        tokens.pop()
    if only_folders := tokens[-1:] == ["/"]:
        tokens.pop()
    if not tokens:
        return None
    parts = [] if "/" in "".join(tokens) else ["(?:.*/)?"]
    tokens = ["/", *(tokens[1:] if tokens[0] == "/" else tokens)]
    for at in range(1, len(tokens)):
        crosses_folders = tokens[at].startswith("**") and tokens[at - 1] == "/"
        if crosses_folders and tokens[at + 1 : at + 2] in ([], ["/"]):
            parts.append("(?:.*/)?" if tokens[at + 1 :] else ".*")
        elif tokens[at] != "/" or parts[-1:] != ["(?:.*/)?"]:
            parts.append(_translated(tokens[at]))
    return _Rule(folder, re.compile("".join(parts), re.DOTALL), line.startswith("!"), only_folders)


def _translated(token: str) -> str:
    if token in ("\\", "["):  # Left open, so git matches nothing with the line.
        return _NOTHING
    if token.startswith("["):
        members = _MEMBER.findall(token[2:-1] if (is_negated := token[1] in "!^") else token[1:-1])
        inside = "".join(
            _CLASSES.get(kind, "") + re.escape(first) + (f"-{re.escape(last)}" if last > first else "")
            for kind, first, last in members
        )
        return f"(?!/)[{'^' * is_negated}{inside}]" if inside else _NOTHING
    return {"*": "[^/]*", "?": "[^/]"}.get(token[0], re.escape(token[-1]))
