"""The variables under which uv installs from where this worker's pip or uv would."""

import configparser
import contextlib
import os
import re
import sys
import tomllib
from pathlib import Path

from rollouts.sandbox.program import JOB_MARK

# A package's build script is users' code, so it is not given the rest, such as the database's address.
PASSED_ON = re.compile(
    rf"{JOB_MARK}|PATH|HOME|LANG|LC_ALL|TMPDIR|NETRC|CC|CXX|CUDA_HOME|(UV|XDG|SSL)_\w+|GIT_SSL_CAINFO"
    r"|(?i:(https?|all|no)_proxy)"
)
UV_INDEXES = ("index", "default-index", "index-url", "extra-index-url", "no-index")
TRANSLATED = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "constraint": "UV_CONSTRAINT",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}


def uv_settings() -> tuple[dict[str, str], list[str]]:
    """Variables and options. uv reads none of pip's settings, so they are translated, unless it has an index."""
    own = {name: value for name, value in os.environ.items() if PASSED_ON.fullmatch(name)}
    if _uv_has_index():
        return own, []
    pip = _pip_settings()
    translated = {name: " ".join(pip[key].split()) for key, name in TRANSLATED.items() if pip.get(key)}
    if "UV_FIND_LINKS" in translated:
        translated["UV_FIND_LINKS"] = ",".join(pip["find-links"].split())
    if "UV_EXTRA_INDEX_URL" in translated:  # As pip does. uv would stop at the first index that has the name.
        translated["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    has_no_index = pip.get("no-index", "").lower() in ("1", "true", "yes", "on")
    return translated | own, ["--no-index"] * has_no_index


def _config_folders() -> list[Path]:
    """The later outranks the earlier."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [
        *map(Path, system),
        Path("/etc"),
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"),
    ]


def _uv_has_index() -> bool:
    files = [folder / "uv/uv.toml" for folder in _config_folders()]
    for file in [Path(named)] if (named := os.environ.get("UV_CONFIG_FILE")) else files:
        with contextlib.suppress(OSError, ValueError):  # uv reports a file that is broken.
            settings = tomllib.loads(file.read_text(encoding="utf-8"))
            if {*settings, *settings.get("pip", {})}.intersection(UV_INDEXES):
                return True
    return any(os.environ.get(f"UV_{key.upper().replace('-', '_')}") for key in UV_INDEXES)


def _pip_settings() -> dict[str, str]:
    *system, etc, user = _config_folders()
    files = [*(each / "pip/pip.conf" for each in system), etc / "pip.conf", Path.home() / ".pip/pip.conf"]
    files += [user / "pip/pip.conf", Path(sys.prefix, "pip.conf")]
    if named := os.environ.get("PIP_CONFIG_FILE"):
        files = [] if named == os.devnull else [*files, Path(named)]
    parser = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error, ValueError):
        parser.read(files)
    pairs = [
        pair for name in ("global", "install") if parser.has_section(name) for pair in parser.items(name)
    ]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in pairs}
