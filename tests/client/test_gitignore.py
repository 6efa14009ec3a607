"""A folder uploads what real git would add."""

import os
import random
import subprocess

from coppice.files import _gathered

NAMES = ["a", "b", "ab", "a.py", "b.db", "é", "#a", "!a", "a b", "a ", "[a]", "1"]
PIECES = [*NAMES, "*", "**", "?", "??", "*.db", "a*", "[ab]", "[!a]", "[a-c]*", "[[:digit:]]", "[", "[b-a]"]
PIECES += ["\\#a", "\\!a", "a\\ ", "\\[a]", "a\\", "[]a]"]


def grow(folder, chance, depth=0):
    folder.mkdir()
    (folder / "kept").touch()
    for name in chance.sample(NAMES, 5):
        grow(folder / name, chance, depth + 1) if chance.random() < 0.5 - depth / 4 else (
            folder / name
        ).touch()
    lines = [
        chance.choice(["", "", "", "!", "!", "/", "!/"])
        + "/".join(chance.choices(PIECES, k=chance.choice([1, 1, 2, 3])))
        + chance.choice(["", "", "", "/", " "])
        for _ in range(chance.randrange(5))
    ]
    text = chance.choice(["\n", "\r\n"]).join([*lines, "!kept", ""])
    (folder / ".gitignore").write_text(text, encoding=chance.choice(["utf-8", "utf-8-sig"]), newline="")


def test_it_agrees_with_git_on_random_trees(tmp_path):
    chance = random.Random(0)
    for number in range(int(os.environ.get("COPPICE_FUZZ", "1")) * 40):
        grow(tmp_path / f"tree{number}", chance)
    (tmp_path / ".gitignore").write_text("/tree*/ab\n**/b/*.py\n")
    git = ["git", "-C", tmp_path, "-c", "core.excludesFile="]
    subprocess.run([*git, "init", "-q"], check=True)
    (tmp_path / ".git/info/exclude").write_text("1\n")
    listed = subprocess.check_output([*git, "ls-files", "-zo", "--exclude-standard"], text=True)
    expected = set(listed.split("\0")[:-1])
    assert 100 < len(expected) < 0.9 * sum(each.is_file() for each in tmp_path.glob("tree*/**/*"))

    assert set(_gathered([(".", tmp_path)])) == expected
    inner = {name for folder in tmp_path.glob("tree*") for name in _gathered([(folder.name, folder)])}
    assert inner == expected - {".gitignore"}
