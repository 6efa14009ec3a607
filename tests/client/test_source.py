import importlib.util
import subprocess
import sys

import pytest

import coppice
from coppice.environments import define
from coppice.source import source_of
from rollouts.sandbox.config import public_definitions
from tests.support.archives import write_tree

SCRIPT = '''
import collections
import functools
import logging
import os
import re as regex
import sqlite3
import xml.dom.minidom
from dataclasses import dataclass
from enum import Enum
from math import inf, sqrt as root
from os.path import join
from random import random
from typing import Literal, Optional

import helpers
from helpers import doubled as twice
from numpy import log, mean

raise_if_sent = sqlite3.connect(":memory:")
NUMBER = regex.compile(r"n(\\d+)", regex.I)
TABLE = {"a": (1,), "b": {2.5, inf}, "c": None}
KEY = "Bearer " + os.environ["SHOP_KEY"]
LIMIT = 3
Mode = Optional[Literal["a", "b"]]
logger = logging.getLogger("shop")


class Colour(Enum):
    RED = 1


@dataclass
class Shape:
    sides: int
    LIMIT = LIMIT

    def square(self):
        return Square(4)


class Square(Shape):
    pass


def noted(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return [function(*arguments), LIMIT]

    return wrapper


@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1


@noted
def everything(text: "Optional[Colour]", mode: Mode = "a", limit=LIMIT):
    logger.debug(text)
    found = [twice(int(each)) for each in NUMBER.findall(text)]
    tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
    numbers = root(4), factorial(limit), float(log(mean([1]))), random() < 1, Shape(3).square().LIMIT
    return found, tag, numbers, TABLE, join("a", "b"), collections.Counter("aa")["a"], Colour.RED.name


def outer(k):
    def closure(completion):
        return k

    def nested():
        return """a
        b"""

    return closure, nested


closure, nested = outer(1)
anonymous = lambda completion: 1
partial = functools.partial(factorial, 1)
method = Shape(1).square
rewrapped = noted(outer)
for k in range(2):
    def late(completion, k=k):
        return k
    early = globals().get("early", late)


def connected():
    return raise_if_sent


def leaking():
    return KEY


def by_module():
    return helpers.doubled(1)


def misspelt():
    return LIMT


def clashing():
    return LIMIT, helpers_limit()


from helpers import limit as helpers_limit
'''
HELPERS = "LIMIT = 4\nFACTOR = 2\ndef doubled(n):\n    return FACTOR * n\ndef limit():\n    return LIMIT\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "a-secret-value")
    for name, text in {"helpers": HELPERS, "script": SCRIPT}.items():
        (file := tmp_path / f"{name}.py").write_text(text)
        spec = importlib.util.spec_from_file_location(name, file)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
    return module


def test_a_function_travels_with_all_that_it_needs_and_nothing_else(script):
    code = source_of([script.everything, script.nested], "tools")
    exec(code, sent := {"__name__": __name__})
    assert sent["everything"]("N21 n2") == script.everything("N21 n2")
    assert sent["nested"]() == script.nested()
    assert "sqlite3" not in code and "helpers" not in code and "Optional" in sent
    assert (sent["Mode"], sent["logger"]) == (script.Mode, script.logger)
    assert set(public_definitions(code)) == {"everything", "nested"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("anonymous", "is a lambda"),
        ("closure", "closure over `k`"),
        ("partial", "is a partial"),
        ("method", "is a method"),
        ("rewrapped", "wrapped after"),
        ("early", "`k` has changed"),
        ("connected", "uses `raise_if_sent`. It holds a Connection"),
        ("leaking", "value of SHOP_KEY"),
        ("by_module", "uses `helpers`. It is a module of your own"),
        ("misspelt", "uses `LIMT`"),
        ("clashing", "Two different things are named `LIMIT`"),
    ],
)
def test_what_cannot_travel_is_refused(script, name, message):
    with pytest.raises(coppice.CoppiceError, match=f"^rewards.0: .*{message}"):
        source_of([getattr(script, name)], "rewards.0")


def test_an_own_module_is_imported_from_the_environments_files(script):
    assert source_of([script.by_module], "tools", {}).startswith("import helpers\n")


PROJECT = {
    "data/price.txt": "7",
    "priced/__init__.py": "from pathlib import Path\ndef price(): return Path(__file__).with_name('p').read_text()",
    "priced/p": "8",
    "q": "9",
    "scoring.py": """import os
from pathlib import Path
from priced import price

FOLDER, TEXT = Path(__file__).parent / "data", os.path.join(os.path.dirname(__file__), "data/price.txt")

def reward():
    files = [FOLDER / "price.txt", Path(TEXT), Path(__file__).with_name("q")]
    return price() + "".join(each.read_text() for each in files)
""",
}


def test_a_function_reads_the_workers_copy_of_its_project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(here := write_tree(tmp_path / "here", PROJECT))
    reward = importlib.import_module("scoring").reward
    del sys.modules["scoring"]
    try:
        (sent,) = define({"files": here, "rewards": reward}, "name", tmp_path).spec["rewards"]
        with pytest.raises(coppice.CoppiceError, match="Give its folder as `files`"):
            source_of([reward], "rewards.0")
    finally:
        del sys.modules["priced"]
    (script := here.rename(tmp_path / "there") / "user_code.py").write_text(f"{sent['code']}print(reward())")
    assert subprocess.check_output([sys.executable, script], text=True) == "8779\n"
