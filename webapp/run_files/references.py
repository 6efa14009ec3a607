"""What a run file refers to and does not hold: code, a provider's files, and secrets."""

import os
from pathlib import Path
from typing import Any

from rollouts.errors import InvalidInput


def beside(folder: Path, name: str) -> Path:
    return Path.home() / name[2:] if name.startswith("~/") else folder / name


def inline_files(settings: Any, place: str, folder: Path) -> None:
    """Reads, at any depth, each `code_file`, and what `files` and `*_files` have as `{file: PATH}`."""
    if not isinstance(settings, dict):
        return
    if "code_file" in settings:
        if "code" in settings:
            raise InvalidInput({f"{place}.code_file": "Give code or code_file, not both."})
        settings["code"] = _read(folder, settings.pop("code_file"), f"{place}.code_file")
    if isinstance(names := settings.get("files"), list):
        settings["files"] = {str(name): {"file": name} for name in names}
    for key, value in settings.items():
        if isinstance(value, dict) and (key == "files" or key.endswith("_files")):
            for name, source in value.items():
                if isinstance(source, dict) and source.keys() == {"file"}:
                    value[name] = _read(folder, source["file"], f"{place}.{key}.{name}")
        else:
            inline_files(value, f"{place}.{key}", folder)


def secret_value(source: Any, place: str, folder: Path) -> str:
    match source:
        case str():
            return source
        case {"variable": str(name), **rest} if not rest:
            if name not in os.environ:
                raise InvalidInput({place: f"The variable {name} is not set."})
            return os.environ[name]
        case {"file": str(name), **rest} if not rest:
            return _read(folder, name, place).rstrip("\r\n")
    raise InvalidInput({place: "Give {variable: NAME}, {file: PATH}, or the value in quotes."})


def _read(folder: Path, name: Any, place: str) -> str:
    path = beside(folder, str(name))
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InvalidInput({place: f"Cannot read {path}: {reason}."}) from None
