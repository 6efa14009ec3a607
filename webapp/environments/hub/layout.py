"""Which of a repository's files make up each config and split, by the hub's documented conventions."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rollouts.errors import CoppiceError

Splits = dict[str, list[str]]
Configs = dict[str, Splits]
DEFAULT_CONFIG, DEFAULT_SPLIT = "default", "train"

# Where a repository has its rows in several formats, the first of these is read.
FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx")
NOT_DATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
NOT_DATA |= {"metadata.json"}
SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def configs_of(paths: Collection[str], declared: Any) -> Configs:
    """`declared` is the `configs` of the dataset's card. Its default config, if it marks one, is also ""."""
    files = sorted(path for path in paths if _is_data(path))
    if not declared:
        return {DEFAULT_CONFIG: _by_names(files)} if files else {}
    configs = {}
    try:
        for config in declared:
            splits = configs[str(config.get("config_name", DEFAULT_CONFIG))] = _declared(config, files)
            if config.get("default"):
                configs[""] = splits
    except (AttributeError, KeyError, TypeError, re.error):
        raise CoppiceError("The `configs` at the top of the dataset's README.md cannot be read.") from None
    return configs if any(configs.values()) else {}


def converted_configs(paths: Collection[str]) -> Configs:
    """The hub's own Parquet copy: CONFIG/SPLIT/0000.parquet."""
    configs: Configs = {}
    for path in sorted(paths):
        if found := re.fullmatch(r"([^/]+)/([^/]+)/[^/]+\.parquet", path):
            configs.setdefault(found[1], {}).setdefault(found[2], []).append(path)
    return configs


def choose(what: str, offered: Mapping[str, Any], asked: str, default: str) -> str:
    """The config or split that was asked for, else the default or the only one."""
    names = [name for name in offered if name]
    if asked in offered:
        return next(name for name in names if offered[name] is offered[asked])
    if not asked and (default in names or len(names) == 1):
        return default if default in names else names[0]
    problem = f"There is no {what} '{asked}'." if asked else f"Choose a {what}."
    more = f" and {len(names) - 60} more" if len(names) > 60 else ""
    raise CoppiceError(
        f"{problem} The dataset has: {', '.join(names[:60]) or 'none that can be read'}{more}."
    )


def format_of(path: str) -> str:
    return posixpath.splitext(path.lower().removesuffix(".gz"))[1]


def _is_data(path: str) -> bool:
    *folders, name = path.split("/")
    is_hidden = name.startswith(".") or any(folder.startswith((".", "__")) for folder in folders)
    return format_of(path) in FORMATS and name not in NOT_DATA and not is_hidden


def _declared(config: dict[str, Any], files: Sequence[str]) -> Splits:
    folder = posixpath.normpath(config.get("data_dir") or ".")
    prefix = "" if folder == "." else f"{folder}/"
    within = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    given = config.get("data_files")
    if not given:
        splits = _by_names(within)
    elif isinstance(given, dict):
        splits = {str(split): _matching(patterns, within) for split, patterns in given.items()}
    elif isinstance(given, list) and isinstance(given[0], dict):
        splits = {str(each["split"]): _matching(each["path"], within) for each in given}
    else:
        splits = {DEFAULT_SPLIT: _matching(given, within)}
    return {split: [prefix + file for file in found] for split, found in splits.items() if found}


def _matching(patterns: str | list[str], files: Sequence[str]) -> list[str]:
    globs = [_glob(pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns)]
    return list(dict.fromkeys(file for glob in globs for file in files if glob.fullmatch(file)))


def _glob(pattern: str) -> re.Pattern[str]:
    """Unlike `fnmatch`'s, a single star stays within a folder."""
    parts = re.findall(r"\*\*/|\*+|\[[^\]]+\]|.", posixpath.normpath(pattern))
    return re.compile(
        "".join(
            WILDCARDS.get(part) or (part.replace("[!", "[^") if part[0] == "[" != part else re.escape(part))
            for part in parts
        )
    )


def _by_names(files: Sequence[str]) -> Splits:
    """The first format whose files name splits is read. Where none does, all of the first is for training."""
    formats = [own for kind in FORMATS if (own := [file for file in files if format_of(file) == kind])]
    if splits := next(filter(None, map(_named_splits, formats)), None):
        return splits
    first, *others = formats or [[]]
    stems = [{file.partition(".")[0] for file in own} for own in formats]
    # JSON beside a table of another name may as well be its description.
    if others and format_of(first[0]) == ".json" and stems[0] != stems[1]:
        raise CoppiceError(
            f"It is not clear whether {first[0]} or {others[0][0]} holds the rows, and the dataset's card does not "
            "say. Download the right one, and upload it."
        )
    return {DEFAULT_SPLIT: first}


def _named_splits(files: Sequence[str]) -> Splits:
    """Shards name their split, else folders do, else files do."""
    splits: Splits = {}
    for shard in filter(None, map(SHARD.fullmatch, files)):
        splits.setdefault(shard[1], []).append(shard[0])
    for part in (posixpath.dirname, posixpath.basename):
        splits = splits or {
            split: found
            for split, words in SPLIT_WORDS.items()
            if (found := [file for file in files if words.intersection(re.split(r"[-._ /0-9]", part(file)))])
        }
    return splits
