"""TRL's GRPOTrainer on a benchmark's work. It runs in an environment of its own, where Coppice is not installed."""

import asyncio
import base64
import inspect
import io
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback

from benchmarks.speed.slow_tool import SlowTool

PAGE_TOKENS = 16


def as_trl_reward(code: str, tasks: list[dict[str, Any]]) -> Callable[..., list[Any]]:
    namespace: dict[str, Any] = {}
    exec(code, namespace)
    function = namespace["reward"]
    wanted = inspect.signature(function).parameters

    def reward(completions: list[Any], index: list[int], **_: Any) -> list[Any]:
        offers = (
            {"task": tasks[at]["row"], "completion": each[-1]["content"]}
            for each, at in zip(completions, index, strict=True)
        )
        return [function(**{key: offer[key] for key in wanted}) for offer in offers]

    return reward


class ToolTurns:
    """A `rollout_func`, since TRL's `tools` need a model that calls them and a chat template that renders them.

    It does what TRL's own tool loop does: all rollouts take a turn through its generator, their tool calls run
    concurrently, and the results' ids are appended and masked out of the loss.
    """

    def __init__(self, turns: int, median_seconds: float, group_size: int) -> None:
        self._turns, self._tool, self._group_size = turns, SlowTool(median_seconds), group_size
        self._played = 0

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        tasks = [
            (self._played + at) // self._group_size % len(trainer.train_dataset) for at in range(len(prompts))
        ]
        self._played += len(prompts)
        openings = trainer._tokenize_prompts(prompts)[0]
        completions: list[list[int]] = [[] for _ in prompts]
        masks: list[list[int]] = [[] for _ in prompts]
        for turn in range(self._turns + 1):
            so_far = [opening + completion for opening, completion in zip(openings, completions, strict=True)]
            replies = trainer._generate_single_turn(so_far, None, 1)[0]
            results = asyncio.run(self._answers(tasks, turn)) if turn < self._turns else [None] * len(tasks)
            for completion, mask, reply, result in zip(completions, masks, replies, results, strict=True):
                following = _ids_after(reply, result, trainer.processing_class) if result else []
                completion += reply + following
                mask += [1] * len(reply) + [0] * len(following)
        return {"prompt_ids": openings, "completion_ids": completions, "logprobs": None, "env_mask": masks}

    async def _answers(self, tasks: list[int], turn: int) -> list[Any]:
        return await asyncio.gather(*(self._tool.answer(task, turn) for task in tasks))


def _ids_after(reply: list[int], result: dict[str, str], tokenizer: Any) -> list[int]:
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}, result]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids: list[int] = tokenizer.encode(text.partition("REPLY")[2], add_special_tokens=False)
    return ids[1:] if reply[-1:] == ids[:1] else ids


@torch.no_grad()
def held_out_reward(job: dict[str, Any], model: Any, tokenizer: Any) -> float:
    """Greedy, and in one batch. GRPOTrainer's own evaluation would sample, and compute a loss too."""
    tasks, conversations = job["held_out"], [task["messages"] for task in job["held_out"]]
    texts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    length = job["config"]["sampling"]["max_tokens"]
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=length, use_cache=True)
    replies = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    completions, indices = [[{"content": each}] for each in replies], list(range(len(tasks)))
    return float(
        sum(sum(as_trl_reward(code, tasks)(completions, indices)) for code in job["rewards"]) / len(tasks)
    )


class StepReporter(TrainerCallback):
    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._mark = time.monotonic()

    def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, Any], **parts: Any) -> None:
        if "completions/mean_length" in logs:
            began, self._mark = self._mark, time.monotonic()
            step = {"step_seconds": self._mark - began, "length_mean": logs["completions/mean_length"]}
            if self._job["held_out"] and state.global_step % self._job["config"]["eval"]["every"] == 0:
                step["held_out"] = held_out_reward(self._job, parts["model"], parts["processing_class"])
            print("STEP", json.dumps(step), flush=True)


def with_frozen_encoder(config: dict[str, Any]) -> dict[str, Any]:
    """The trainer's arguments for a vision-language model of which only the language model is trained."""
    model = AutoModelForImageTextToText.from_pretrained(config["model"], dtype="float32").requires_grad_(
        False
    )
    for part in (model.get_decoder(), model.get_output_embeddings()):
        part.requires_grad_(True)
    processor = AutoProcessor.from_pretrained(config["model"], **config["processor_kwargs"])
    return {"model": model, "processing_class": processor}


def task_row(task: dict[str, Any], index: int, image_columns: list[str] | None) -> dict[str, Any]:
    files = [base64.b64decode(task["row"][name].partition(",")[2]) for name in image_columns or ()]
    images = {"images": [Image.open(io.BytesIO(file)).convert("RGB") for file in files]} if files else {}
    return {"prompt": task["messages"], "index": index, **images}


def train(job: dict[str, Any], folder: Path) -> None:
    config, tool = job["config"], job["tool"]
    arguments = trl.GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs=None if job["images"] else {"dtype": "float32"},
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        max_steps=config["steps"],
        shuffle_dataset=False,
        seed=config.get("seed", 0),
        num_generations=config["group_size"],
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=config["groups_per_step"] * config["group_size"] // job["micro_batch"],
        max_completion_length=config["sampling"]["max_tokens"],
        temperature=config["sampling"].get("temperature", 1.0),
        learning_rate=config["optimizer"]["learning_rate"],
        lr_scheduler_type="constant",
        use_transformers_continuous_batching=job["generation"] == "continuous",
        transformers_continuous_batching_config={
            "page_size": PAGE_TOKENS,
            "num_blocks": job["cache_tokens"] // PAGE_TOKENS,
            # Without flash attention each query is scored against the whole batch's keys, so small batches win.
            "max_batch_tokens": 128,
            "max_requests_per_batch": 8,
        },
        # Its fastest choices: no recomputation, no reference model, a fused optimizer.
        gradient_checkpointing=False,
        beta=0.0,
        optim="adamw_torch_fused",
        save_strategy="steps" if (every := config["checkpoints"]["every"]) else "no",
        save_steps=every or 1,
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
    )
    trl.GRPOTrainer(
        **with_frozen_encoder(config) if job["images"] else {"model": config["model"]},
        args=arguments,
        reward_funcs=[as_trl_reward(code, job["tasks"]) for code in job["rewards"]],
        train_dataset=Dataset.from_list(
            [task_row(task, index, job["images"]) for index, task in enumerate(job["tasks"])]
        ),
        rollout_func=tool and ToolTurns(tool["turns"], tool["median_seconds"], config["group_size"]),
        callbacks=[StepReporter(job)],
    ).train()


if __name__ == "__main__":
    given = Path(sys.argv[1])
    train(json.loads(given.read_text()), given.parent)
