"""Loads a model for sequence classification and scores texts with it. Only a reward model's process imports this."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from rollouts.errors import CoppiceError
from rollouts.modeling.architecture import explained
from rollouts.modeling.device import device_kind, prefers_bfloat16
from rollouts.modeling.files import hub_revision, model_folder
from rollouts.modeling.loading import load_tokenizer
from rollouts.modeling.trust import VARIABLE, is_trusted

BATCH_TOKENS = 4096
"""With padding, unless one input is longer."""
Encoding = dict[str, list[int]]


class Classifier:
    def __init__(
        self, model: str, revision: str | None, device: str, memory_mb: int, concurrency: int
    ) -> None:
        torch.set_num_threads(concurrency)
        self._name, self._device = model, torch.device(device_kind(device))
        dtype = torch.bfloat16 if prefers_bfloat16(self._device) else torch.float32
        folder = model_folder(model, revision, weights=False)
        self.commit = hub_revision(folder)
        if revision and self.commit != revision:
            raise CoppiceError(
                f"Model '{model}' is a folder on the worker, so it has no revision. Leave that out."
            )
        if (needed := _parameters(folder, model) * dtype.itemsize / 2**20) > memory_mb:
            raise CoppiceError(
                f"The weights of '{model}' take {needed:,.0f} MiB, and its memory_mb is {memory_mb:,}."
            )
        self._module = _load(model_folder(model, self.commit), model, dtype).to(self._device)
        self._tokenizer = load_tokenizer(folder, model)
        config = self._module.config.get_text_config()
        config.use_cache = False
        if getattr(config, "pad_token_id", None) is None:  # By it a decoder finds each row's last token.
            config.pad_token_id = self._tokenizer.pad_token_id
        self._pad_id: int | None = config.pad_token_id
        positions = getattr(config, "max_position_embeddings", None)
        self._limit: int = min(self._tokenizer.model_max_length, positions or 2**31)
        special = [each.content for each in self._tokenizer.added_tokens_decoder.values() if each.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def score(
        self,
        texts: list[dict[str, Any]],
        class_label: str | None,
        input: str,
        max_tokens: int | None,
        overlong: str,
    ) -> list[dict[str, Any]]:
        """For each text its `value` and how many tokens were `dropped`, or an `error`."""
        value_of, form = self._reading(class_label), self._form(input, class_label)
        limit = min(self._limit, max_tokens or self._limit)
        answers: list[dict[str, Any]] = []
        # Equal inputs are computed once: padded differently they would differ, and their group would not be flat.
        waiting: dict[tuple[int, ...], tuple[Encoding, list[dict[str, Any]]]] = {}
        for text in texts:
            try:
                encoding, dropped = self._encode(self._inert(text), form, limit, overlong)
            except CoppiceError as error:
                answers.append({"error": str(error)})
                continue
            answers.append({"dropped": dropped})
            waiting.setdefault(tuple(encoding["input_ids"]), (encoding, []))[1].append(answers[-1])
        for batch in self._batches(sorted(waiting, key=lambda ids: (-len(ids), ids))):
            for ids, logits in zip(batch, self._logits([waiting[ids][0] for ids in batch]), strict=True):
                for answer in waiting[ids][1]:
                    answer["value"] = value_of(logits).item()
        return answers

    def _reading(self, class_label: str | None) -> Callable[[torch.Tensor], torch.Tensor]:
        config = self._module.config
        places = {label: place for place, label in config.id2label.items()}
        if class_label is None and config.num_labels == 1:
            return lambda logits: logits[0]
        if class_label not in places:
            raise CoppiceError(
                f"Set class_label to one of the labels of '{self._name}': {', '.join(list(places)[:40])}."
            )
        if config.num_labels == 1 or config.problem_type == "multi_label_classification":
            return lambda logits: logits.sigmoid()[places[class_label]]
        return lambda logits: logits.softmax(0)[places[class_label]]

    def _form(self, asked: str, class_label: str | None) -> str:
        has_template = bool(self._tokenizer.chat_template)
        if asked == "conversation" and not has_template:
            raise CoppiceError(f"Model '{self._name}' has no chat template. Set input to pair or reply.")
        if asked != "auto":
            return asked
        return "reply" if class_label else "conversation" if has_template else "pair"

    def _inert(self, value: Any) -> Any:
        """A special token that a reply spells out gets a space, or the reply could add turns of its own."""
        if isinstance(value, dict):
            return {key: self._inert(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._inert(item) for item in value]
        if not isinstance(value, str):
            return value
        text = value.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _encode(self, text: dict[str, Any], form: str, limit: int, overlong: str) -> tuple[Encoding, int]:
        tokenizer = self._tokenizer
        parts = [text["prompt"], text["reply"]] if form == "pair" else [text["reply"]]
        if form == "conversation":
            messages = [{**each, "content": each.get("content") or ""} for each in text["messages"]]
            try:
                parts = [tokenizer.apply_chat_template(messages, tokenize=False)]
            except Exception as error:
                raise CoppiceError(
                    f"The chat template of '{self._name}' refuses the conversation: {error}"
                ) from None

        def encoded(**options: Any) -> Encoding:
            # As a batch of one, since an empty second text is otherwise taken for none.
            batch = tokenizer(
                *([part] for part in parts), add_special_tokens=form != "conversation", **options
            )
            return {name: rows[0] for name, rows in batch.items()}

        encoding = encoded(verbose=False, return_attention_mask=True)
        if not (
            length := len(encoding["input_ids"])
        ):  # Silence must be scored too, or nothing would discourage it.
            parts[-1] = tokenizer.eos_token or " "
            return encoded(return_attention_mask=True), 0
        if length <= limit:
            return encoding, 0
        if overlong == "unscored":
            raise CoppiceError(
                f"The input is too long for the reward model, which reads {limit:,} tokens. Set overlong to keep_start "
                f"or keep_end, or sample fewer.\nIt has {length:,} tokens."
            )
        tokenizer.truncation_side = "right" if overlong == "keep_start" else "left"
        return encoded(truncation=True, max_length=limit, return_attention_mask=True), length - limit

    def _batches(self, longest_first: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
        while longest_first:
            size = 1 if self._pad_id is None else max(1, BATCH_TOKENS // len(longest_first[0]))
            yield longest_first[:size]
            longest_first = longest_first[size:]

    @torch.inference_mode()
    def _logits(self, encodings: list[Encoding]) -> torch.Tensor:
        """Padded on the right, which moves no token's position."""
        width = len(encodings[0]["input_ids"])
        inputs = {}
        for name in encodings[0]:
            padding = [self._pad_id if name == "input_ids" else 0] * width
            inputs[name] = torch.tensor(
                [[*each[name], *padding][:width] for each in encodings], device=self._device
            )
        logits: torch.Tensor = self._module(**inputs).logits
        return logits.double().cpu()


def _parameters(folder: Path, name: str) -> int:
    """Needs no weights, so that a model which will not do is refused before they are fetched."""
    trusted = is_trusted(folder)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    except Exception as error:
        raise CoppiceError(f"Model '{name}' could not be read.\n\n{explained(error)}") from None
    has_own_class = "AutoModelForSequenceClassification" in (getattr(config, "auto_map", None) or {})
    if (
        has_own_class and not trusted
    ):  # transformers would use its own class for the family, which scores otherwise.
        raise CoppiceError(
            f"Model '{name}' has Python code of its own. An administrator can allow that by listing it in {VARIABLE}."
        )
    classes = config.architectures or []
    if classes and not has_own_class and not classes[0].endswith("ForSequenceClassification"):
        raise CoppiceError(
            f"Model '{name}' is a {classes[0]}, and no model for sequence classification. "
            "For a model that writes its grades, use a judge."
        )
    with torch.device("meta"):
        skeleton = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trusted)
    return sum(each.numel() for each in skeleton.parameters())


def _load(folder: Path, name: str, dtype: torch.dtype) -> Any:
    try:
        module, report = AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=is_trusted(folder),
            output_loading_info=True,
        )
    except Exception as error:
        raise CoppiceError(
            f"Model '{name}' could not be loaded from safetensors.\n\n{explained(error)}"
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise CoppiceError(f"Model '{name}' lacks weights, such as {missing[0]}, that would be left random.")
    return module
