"""The base's own config, tokenizer and processor files, changed only where they must be.

transformers would write them in its newest form, whose keys older readers pass over in silence.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollouts.chat.format import ChatFormat
from rollouts.chat.portable import portable_template
from rollouts.modeling.architecture import read_config
from rollouts.modeling.trust import is_trusted

TEXT_FILES = [
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json", "*processor_config.json", "chat_template.json"),
    "generation_config.json",
]
"""A local folder may hold anything else, which is not ours to hand out."""


def write_text_files(base: Path, folder: Path, chat: ChatFormat) -> None:
    for pattern in [*TEXT_FILES, "LICENSE*", "NOTICE*", *["*.py"] * is_trusted(base)]:
        for file in filter(Path.is_file, base.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    _write_template(folder, portable_template(chat))
    _write_stop_ids(base, folder, chat)


def write_config(base: Path, folder: Path, dtype: str) -> None:
    shutil.copyfile(base / "config.json", folder / "config.json")
    with edited(folder / "config.json") as config:
        if "dtype" not in config:
            config["torch_dtype"] = dtype
        for part in filter(None, [config, *map(config.get, read_config(base).sub_configs)]):
            part.pop("quantization_config", None)
            part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})


def declare_untied(base: Path, folder: Path) -> None:
    """An adapter may have parted the head from the embedding. Readers that go by the config would drop the head."""
    own = read_config(base)
    if any(getattr(each, "tie_word_embeddings", False) for each in (own, own.get_text_config())):
        with edited(folder / "config.json") as config:
            for part in filter(None, [config, config.get("text_config")]):
                part["tie_word_embeddings"] = False


def _write_template(folder: Path, template: str) -> None:
    """New readers take the file. Old ones take the tokenizer's key, or their processor's."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    with edited(folder / "tokenizer_config.json") as config:
        config["chat_template"] = template
    for file in [*folder.glob("chat_template.json"), *folder.glob("processor_config.json")]:
        with edited(file) as config:
            if "chat_template" in config:
                config["chat_template"] = template


def _write_stop_ids(base: Path, folder: Path, chat: ChatFormat) -> None:
    with edited(folder / "generation_config.json") as config:
        if not config:  # Once there is this file, readers no longer look for these in config.json.
            text = read_config(base).get_text_config()
            config.update({key: getattr(text, key, None) for key in ("bos_token_id", "pad_token_id")})
        found = config.get("eos_token_id")
        own = [found] if isinstance(found, int) else found or []
        if added := sorted(chat.stop_ids - set(own)):
            config["eos_token_id"] = own + added


@contextmanager
def edited(file: Path) -> Iterator[dict[str, Any]]:
    """A file in which nothing changes stays as it is, byte for byte."""
    content = file.read_bytes() if file.exists() else b"{}"
    yield (fields := json.loads(content))
    if fields != json.loads(content):
        file.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
