import itertools

import pytest
from transformers import AutoConfig

from rollouts.chat.format import ChatFormat
from rollouts.chat.history import Exchange
from rollouts.collection.mixture import Source
from rollouts.engines.torch_engine import TorchEngine
from rollouts.prompts.tasks import Tasks
from rollouts.providers.single_turn import SingleTurn
from rollouts.schema import parse
from rollouts.types import Call, Reply, ToolCall
from tests.rollouts.chat.test_templates import TOOLS
from tests.support.agents import agent
from tests.support.chat_templates import CALLS, templated
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.real_shapes import real_config
from tests.support.training import ROWS, environment
from tests.support.vllm_runs import torch_in_place_of_vllm
from trainer.config import RunConfig
from trainer.learner.rank_worker import RankWorker
from trainer.preflight.costs import GIB, check_logprobs, check_memory, check_time
from trainer.preflight.run import preflight
from trainer.preflight.short_run import trial_of
from trainer.preflight.tools import check_tools, round_trip


@pytest.fixture
def examine(tiny_model, tmp_path):
    async def examine(spec=None, **settings):
        spec = spec or environment()
        tasks = Tasks("words", ROWS, spec)
        defaults = {"model": str(tiny_model), "groups_per_step": 2, "sampling": {"max_tokens": 6}}
        config = parse(RunConfig, {**defaults, **settings})
        checks = await preflight(config, [Source("words", spec, tasks, tasks)], tmp_path / "scratch")
        assert not list(tmp_path.rglob("coppice.json")), "a checkpoint was left"
        assert all(check.summary and check.verdict not in ("waiting", "running") for check in checks)
        return {check.name: check for check in checks}

    return examine


def having(verdict, checks):
    return [name for name, check in checks.items() if check.verdict == verdict]


async def test_a_sound_run_is_measured_whatever_its_placement(examine):
    checks = await examine(placement="separate", learner={"nodes": 2, "strategy": "fsdp"}, steps=100)
    assert (having("skipped", checks), having("warning", checks), having("failed", checks)) == (
        ["tools"],
        ["rewards"],
        [],
    )
    assert checks["template"].figures["prompt"].endswith("<|im_end|>\n<|im_start|>assistant\n")
    rewards, time = checks["rewards"].figures, checks["time"].figures
    assert (rewards["rollouts"], len(rewards["groups"])) == (32, 4) and rewards["reward_std"] > 0
    assert "sampling.max_tokens" in checks["rewards"].findings[0].advice
    assert checks["logprobs"].figures["gap"] < 1e-4
    assert 0 < checks["memory"].figures["peak_bytes"] < checks["memory"].figures["available_bytes"]
    assert time["total_seconds"] == pytest.approx(100 * time["step_seconds"] + time["evaluation_seconds"])


@pytest.mark.parametrize(
    ("spec", "settings", "failed", "cause"),
    [
        ({}, {"model": "/no/such/model"}, "model", "was not found"),
        ({}, {"lora": {"target_modules": ["absent"]}}, "model", "absent"),
        ({"code": "import absent\ndef reward(completion): return 1"}, {}, "rewards", "absent"),
        ({"code": "def reward(completion): return 1 / 0"}, {}, "rewards", "ZeroDivisionError"),
        ({"rewards": []}, {}, "rewards", "no reward"),
        ({"prompt": {"user": "{{ word.absent.deeper }}"}}, {}, "template", "Task 0"),
        ({}, {"engine": {"context_length": 8}}, "template", "fill the context"),
        ({"provider": {"kind": "tools", "code": "import absent\ndef f(): ..."}}, {}, "environment", "absent"),
    ],
)
async def test_a_fault_is_reported_as_its_own_checks(examine, spec, settings, failed, cause):
    checks = await examine(environment(**spec), **settings)
    assert having("failed", checks) == [failed]
    finding = checks[failed].findings[0]
    assert cause in finding.problem + finding.detail and finding.advice


async def test_a_provider_that_raises_fails_the_environment(examine, monkeypatch):
    async def play(*_):
        raise LookupError("no such room")

    monkeypatch.setattr(SingleTurn, "play", play)
    checks = await examine()
    assert having("failed", checks) == ["environment"] and checks["model"].verdict == "passed"
    assert checks["environment"].findings[0].problem == "LookupError: no such room"


async def test_a_step_that_does_not_fit_fails_memory_and_keeps_the_groups(examine, monkeypatch):
    async def update(*_):
        raise MemoryError

    monkeypatch.setattr(RankWorker, "update", update)
    checks = await examine()
    assert having("failed", checks) == ["memory"] and checks["rewards"].figures["groups"]


async def test_a_model_is_refused_before_its_weights_are_fetched(examine, tmp_path, monkeypatch):
    """The hub is a folder here, which notes the files that are asked of it."""
    asked = []

    def download(name, allow_patterns, **_):
        asked.extend(allow_patterns)
        return tmp_path / name

    monkeypatch.setattr("rollouts.modeling.files.snapshot_download", download)
    monkeypatch.setattr("trainer.preflight.costs.memory_room", lambda device: 40 * GIB)
    real_config("Llama-3.1-8B").save_pretrained(tmp_path / "some/llama")
    tiny_tokenizer().save_pretrained(tmp_path / "some/llama")
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "some/t5")

    checks = await examine(model="some/llama", device="cpu")
    assert having("failed", checks) == ["memory"] and "`lora: {}`" in checks["memory"].findings[0].advice
    assert checks["memory"].figures["plan"]["planned_bytes"] > 16 * 8e9
    checks = await examine(model="some/t5")
    assert having("failed", checks) == ["model"]
    assert checks["model"].findings[0].problem.startswith("Model 'some/t5' is of the family t5")
    assert "*.json" in asked and "*.safetensors" not in asked


async def test_a_plan_that_does_not_fit_only_warns_while_the_weights_do(examine, monkeypatch):
    rooms = iter([GIB // 4, 100 * GIB])  # For the plan, and then for the measurement.
    monkeypatch.setattr("trainer.preflight.costs.memory_room", lambda device: next(rooms))
    monkeypatch.setattr("trainer.preflight.run.memory_room", lambda device: next(rooms))
    memory = (await examine(device="cpu"))["memory"]
    assert memory.verdict == "warning" and "By the plan" in memory.findings[0].problem
    assert memory.figures["peak_bytes"] and not memory.figures["plan"]["fits"]


async def test_flat_groups_warn_and_still_show_a_sampler_that_disagrees(examine, monkeypatch):
    generate = TorchEngine.generate

    async def skewed(self, request):
        call = await generate(self, request)
        call.logprobs = [each - 0.5 for each in call.logprobs]
        return call

    monkeypatch.setattr(TorchEngine, "generate", skewed)
    checks = await examine(environment("def reward(completion): return 1"))
    assert any("Every rollout got 1" in each.problem for each in checks["rewards"].findings)
    assert having("failed", checks) == ["logprobs"]
    assert checks["logprobs"].figures["gap"] == pytest.approx(0.5, abs=1e-3)


async def test_offered_tools_make_the_round_trip_and_count_in_the_prompt(examine):
    code = 'def add(a: int, b: int):\n    """Adds."""\n    return a + b'
    checks = await examine(environment(provider={"kind": "tools", "code": code}), group_size=2)
    assert '{"name": "add", "arguments": {"a": 2, "b": 2}}' in checks["tools"].figures["call"]
    assert [each.problem[:24] for each in checks["tools"].findings] == ["The model called no tool"]
    template = checks["template"].figures
    assert "Adds." in template["prompt"] and template["median_tokens"] > 0.9 * template["longest_tokens"]


async def test_an_engine_with_its_own_weights_is_updated(examine, monkeypatch):
    torch_in_place_of_vllm(monkeypatch)
    checks = await examine(optimizer={"learning_rate": 1e-2})
    assert not having("failed", checks) and checks["logprobs"].figures["gap"] < 1e-4


@pytest.mark.full
async def test_a_learner_of_two_processes_is_measured(examine):
    checks = await examine(environment("def reward(completion): return 1"), learner={"processes": 2})
    assert not having("failed", checks) and checks["logprobs"].verdict == checks["time"].verdict == "passed"


@pytest.mark.parametrize("template", CALLS)
async def test_real_templates_make_the_round_trip(template):
    written, findings = await round_trip(ChatFormat(templated(template)), TOOLS)
    assert "save" in written and not findings


async def test_a_template_that_opens_reasoning_and_never_keeps_it_only_gets_a_warning():
    _, [finding] = await round_trip(ChatFormat(templated("deepseek_r1_distill")), TOOLS)
    assert "rewrites earlier turns" in finding.problem


@pytest.mark.parametrize(
    ("old", "new", "verdict", "cause"),
    [
        ("['content'] }}", "['content'] | replace('\"', \"'\") }}", "failed", "not valid JSON"),
        ("<|im_", "<", "failed", "no token at which sampling stops"),
        ("['content'] }}", "['content'] | replace('It is done.', '') }}", "failed", "leaves out"),
    ],
)
async def test_a_template_that_breaks_the_round_trip_is_named(old, new, verdict, cause):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHATML.replace(old, new)
    reply = Reply("", {}, [ToolCall("save", {})], "stop")
    check = await check_tools(ChatFormat(tokenizer), [[Exchange([], TOOLS, reply, Call([], [], [], []))]])
    assert check.verdict == verdict and cause in check.findings[0].problem


def test_the_trial_of_any_valid_run_is_valid():
    choices = {
        "placement": ["colocated", "separate"],
        "learner": [{}, {"nodes": 2, "strategy": "fsdp"}, {"processes": 2, "strategy": "fsdp"}],
        "engine": [
            {},
            {"kind": "torch"},
            {"vllm": {"tensor_parallel": 2}},
            {"vllm": {"urls": ["http://a.invalid"]}},
        ],
        "optimizer": [{}, {"schedule": "cosine", "warmup_steps": 9, "final_ratio": 0.1}],
    }
    for values in itertools.product(*choices.values()):
        settings = dict(zip(choices, values, strict=True))
        is_apart = settings["placement"] == "separate" or "vllm" in settings["engine"]
        if is_apart or not settings["learner"]:
            trial = trial_of(RunConfig(model="m", flat_groups="refill", max_refills=9, **settings))
            assert parse(RunConfig, trial.model_dump()) == trial and trial.learner.nodes == 1


def test_time_is_scaled_to_the_whole_step_and_bounded_by_the_clock():
    phases = {"sampling": 3.0, "learning": 1.0, "waiting": 1.0}
    whole = check_time(RunConfig(model="m", groups_per_step=16, steps=25), 8, phases, 100, [64, 0]).figures
    assert (whole["step_seconds"], whole["evaluation_seconds"], whole["total_seconds"]) == (10, 16, 266)
    assert check_time(RunConfig(model="m", max_minutes=1), 4, phases, 100, [0]).figures["steps"] == 12
    assert "eval.tasks" in check_time(RunConfig(model="m"), 4, phases, 100, [10_000]).findings[0].advice


def test_memory_warns_when_it_is_tight_or_ran_out():
    config = RunConfig(model="m")
    verdicts = [
        check_memory(config, peak * GIB, 10 * GIB, "cuda", budget).verdict
        for peak, budget in [(5, 2048), (9, 2048), (5, 512)]
    ]
    assert verdicts == ["passed", "warning", "warning"]


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_a_float32_server_is_not_advised_under_lora(lora):
    check = check_logprobs(parse(RunConfig, {"model": "m", "lora": lora}), [0.1], is_vllm=True, bfloat16=True)
    assert "`engine.kind: torch`" in str(check.findings)
    assert ("engine.vllm.dtype: float32" in str(check.findings)) == (lora is None)


async def test_a_verifier_that_always_raises_is_named_and_the_tasks_are_not_blamed(examine):
    verify = {"command": ["python", "-c", "{}['answer']"]}
    checks = await examine(environment(provider=agent("chat('hi')", verify=verify), rewards=[]), group_size=2)
    [finding] = checks["environment"].findings
    assert "8 of 8 rollouts" in finding.problem and "verifier: KeyError" in finding.problem
    assert finding.detail == "KeyError: 'answer'" and "easier" not in str(checks["rewards"].findings)


async def test_the_reward_probes_are_run(examine):
    checks = await examine(environment("def reward(completion): return 1 / (1 + len(completion))"))
    assert any(each.problem.startswith("An empty reply") for each in checks["rewards"].findings)
