import gc
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rollouts import CoppiceError
from rollouts.modeling.adapters import widen_module
from rollouts.modeling.loading import chat_format, load_module
from tests.support.checkpoints import IDS, gap, logprobs, save_checkpoint
from tests.support.families import load_plain, save_family
from tests.support.models import CHATML, save_tiny_model
from tests.support.training import train
from trainer.algorithm.packing import Path as TreePath
from trainer.jobs.export import export_checkpoint

LORA = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]}


def read(file):
    return json.loads(file.read_text())


def edit(file, **changes):
    file.write_text(json.dumps({**(read(file) if file.exists() else {}), **changes}))


def tensors_in(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def on_base(base, adapter):
    return logprobs(peft.PeftModel.from_pretrained(load_plain(base), adapter))


@pytest.fixture(autouse=True)
def _quick_collection():
    """An export collects garbage before each load, and most of that time would go on imported modules."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def base(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "base")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "checkpoint"


@pytest.mark.parametrize(("lora", "merged"), [(None, True), ({"rank": 4}, True), ({"rank": 4}, False)])
async def test_an_export_gives_the_trained_logprobs_and_not_the_base_models(
    tiny_model, tmp_path, out, lora, merged
):
    run = await train(tiny_model, tmp_path, lora=lora)
    await run.save()
    export_checkpoint(run.store.checkpoints[3], out, merged=merged)
    policy, ids = run.learner.models.policy, IDS[0].tolist()
    trained = policy.logits(policy.hidden(ids, [TreePath(torch.arange(len(ids)).numpy(), 0)])).log_softmax(-1)
    exported, base = (logprobs(AutoModelForCausalLM.from_pretrained(each)) for each in (out, tiny_model))
    assert gap(exported, trained) < 1e-4 and gap(base, trained) > 0.1
    assert AutoTokenizer.from_pretrained(out).chat_template.endswith(CHATML)
    files = {path.name for path in out.iterdir()}
    assert ("model.safetensors" if merged else "adapter_model.safetensors") in files
    assert "optimizer.pt" not in files


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["merge", "file", "stack"])
def test_a_wrong_export_is_discarded_whatever_its_dtype(
    base, saved, out, tmp_path, monkeypatch, fault, dtype
):
    parent = save_checkpoint(tmp_path / "parent", load_plain(base), base, lora=LORA)
    save_checkpoint(saved, parent, tmp_path / "parent", lora=LORA)
    target, stand_in = {
        "merge": ("merged._in_base_class", lambda *_: load_plain(base)),
        "file": ("merged.save_file", lambda _, file, __: shutil.copy(base / "model.safetensors", file)),
        "stack": ("adapter._scale", lambda *_: 1.0),
    }[fault]
    monkeypatch.setattr(f"trainer.jobs.export.{target}", stand_in)
    with pytest.raises(CoppiceError, match="logprobs differ"):
        export_checkpoint(saved, out, merged=fault != "stack", dtype=dtype)
    assert {each.name for each in tmp_path.iterdir()} == {"base", "parent", "checkpoint"}


def test_a_forks_export_has_the_original_bases_own_files(base, saved, out, tmp_path):
    config = read(base / "config.json")
    del config["rope_parameters"], config["dtype"]
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 5e4, "torch_dtype": "float32"}))
    (base / "notes.json").write_text("{}")
    parent = save_checkpoint(tmp_path / "parent", load_plain(base), base)
    trained = logprobs(save_checkpoint(saved, parent, tmp_path / "parent", lora=LORA))
    assert "rope_theta" not in read(tmp_path / "parent" / "config.json")

    assert export_checkpoint(saved, out).lineage.name == str(base)
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert gap(logprobs(load_plain(out)), trained) < 1e-4 and not (out / "notes.json").exists()
    with pytest.raises(CoppiceError, match="parent trained all weights"):
        export_checkpoint(saved, tmp_path / "adapter", merged=False)


@pytest.mark.parametrize(("dtype", "merged"), [("bfloat16", True), ("float16", True), ("bfloat16", False)])
def test_the_gap_of_a_cast_is_measured(base, saved, out, dtype, merged):
    trained = save_checkpoint(saved, load_plain(base), base, lora=LORA)
    exported = export_checkpoint(saved, out, merged=merged, dtype=dtype)
    assert {each.dtype for each in tensors_in(out).values()} == {getattr(torch, dtype)}
    assert not merged or read(out / "config.json")["dtype"] == dtype
    loaded = load_plain(out) if merged else peft.PeftModel.from_pretrained(load_plain(base), out)
    prompt = [{"role": "user", "content": "Name three trees that grow back from a stump, and add 17 to 25."}]
    inputs = AutoTokenizer.from_pretrained(out).apply_chat_template(
        prompt, add_generation_prompt=True, return_tensors="pt"
    )
    found = gap(*(each(input_ids=inputs["input_ids"]).logits.log_softmax(-1) for each in (loaded, trained)))
    assert found > 2e-4 and exported.logprob_gap == pytest.approx(found, abs=3e-5)


def test_weights_beyond_float16_are_refused(base, saved, out):
    (module := load_plain(base)).model.norm.weight.data[0] = 1e5
    save_checkpoint(saved, module, base)
    with pytest.raises(CoppiceError, match=r"too large for torch\.float16"):
        export_checkpoint(saved, out, dtype="float16")


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
def test_shards_have_the_bases_tensor_names_and_its_processor(tmp_path, saved, out, monkeypatch, family):
    monkeypatch.setattr("trainer.jobs.export.merged.SHARD_BYTES", 400_000)
    base = save_family(tmp_path / "base", family)
    edit(base / "preprocessor_config.json", size=16)
    edit(base / "chat_template.json", chat_template="The processor's own.")
    trained = logprobs(save_checkpoint(saved, load_plain(base), base))
    export_checkpoint(saved, out)
    places = read(out / "model.safetensors.index.json")["weight_map"]
    assert places.keys() == tensors_in(out).keys() == tensors_in(base).keys() and len({*places.values()}) > 1
    assert gap(logprobs(load_plain(out)), trained) < 1e-4
    assert read(out / "preprocessor_config.json") == {"size": 16}
    assert read(out / "chat_template.json")["chat_template"] == (out / "chat_template.jinja").read_text()


@pytest.mark.parametrize(
    ("family", "lora"),
    [("qwen3_5", None), ("qwen3_5", LORA), ("qwen3_5_moe", {"r": 2, "target_modules": "all-linear"})],
    ids=["full", "adapter", "adapter-on-experts"],
)
def test_a_checkpoint_of_the_text_class_is_exported_in_the_multimodal_one(tmp_path, saved, out, family, lora):
    base = save_family(tmp_path / "base", family)
    weights = tensors_in(base) | {"mtp.fc.weight": torch.ones(2, 2)}  # transformers does not load this head.
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    text = AutoModelForCausalLM.from_pretrained(base)
    assert not hasattr(text.model, "visual")
    trained = logprobs(save_checkpoint(saved, text, base, lora=lora))
    assert gap(logprobs(load_plain(base)), trained) > 0.1

    export_checkpoint(saved, out)
    exported = tensors_in(out)
    assert exported.keys() == weights.keys() and gap(logprobs(load_plain(out)), trained) < 1e-4
    assert all(torch.equal(exported[name], each) for name, each in weights.items() if "visual" in name)
    if lora:
        export_checkpoint(saved, tmp_path / "adapter", merged=False)
        assert gap(on_base(base, tmp_path / "adapter"), trained) < 1e-4


def test_a_dequantised_base_loses_its_quantization_config(tmp_path, saved, out):
    base = save_family(tmp_path / "base", "gpt_oss")
    torch.manual_seed(0)
    weights = tensors_in(base)
    whole = set(weights)
    for name in [each for each in weights if each.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, rows, columns // 32), 121, dtype=torch.uint8)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    edit(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    lora = {"r": 4, "target_modules": ["q_proj"]}
    trained = logprobs(save_checkpoint(saved, load_module(base, "base"), base, lora=lora))
    export_checkpoint(saved, out)
    assert "quantization_config" not in read(out / "config.json") and tensors_in(out).keys() == whole
    assert gap(logprobs(load_plain(out)), trained) < 1e-4


def test_a_chain_of_forks_becomes_one_adapter_on_the_original_base(tmp_path, out):
    model = base = save_tiny_model(tmp_path / "base", "qwen3")
    module = load_plain(base)
    chain = [
        {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "embed_tokens"], "use_rslora": True},
        {**LORA, "rank_pattern": {"down_proj": 3}, "alpha_pattern": {"down_proj": 20}},
        {"r": 3, "target_modules": ["q_proj", "up_proj"]},
    ]
    for number, lora in enumerate(chain):
        module = save_checkpoint(tmp_path / f"fork-{number}", module, model, lora=lora)
        model = tmp_path / f"fork-{number}"
    export_checkpoint(model, out, merged=False)
    config = read(out / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["r"], config["rank_pattern"]) == (str(base), 9, {})
    assert gap(on_base(base, out), logprobs(module)) < 1e-4


def test_a_fork_of_more_than_plain_lora_is_only_exported_merged(base, saved, out, tmp_path):
    parent = save_checkpoint(tmp_path / "dora", load_plain(base), base, lora={**LORA, "use_dora": True})
    trained = logprobs(save_checkpoint(saved, parent, tmp_path / "dora", lora=LORA))
    with pytest.raises(CoppiceError, match="dora is more than plain LoRA"):
        export_checkpoint(saved, out, merged=False)
    export_checkpoint(saved, out)
    assert gap(logprobs(load_plain(out)), trained) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_a_head_that_an_adapter_has_parted_from_the_embedding_is_declared_so(tmp_path, saved, out, family):
    base, parent = save_family(tmp_path / "base", family, tie_word_embeddings=True), tmp_path / "parent"
    settings = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(load_plain(base), settings).save_pretrained(parent, save_embedding_layers=False)
    AutoTokenizer.from_pretrained(base).save_pretrained(parent)
    trained = logprobs(save_checkpoint(saved, load_module(parent, "parent"), parent, lora=LORA))
    export_checkpoint(saved, out)
    exported = load_plain(out)
    assert (
        not exported.config.tie_word_embeddings and not exported.config.get_text_config().tie_word_embeddings
    )
    assert gap(logprobs(exported), trained) < 1e-3


@pytest.mark.parametrize("held", ["bfloat16", "nf4"])
def test_a_narrow_base_is_merged_as_it_was_held_and_its_adapters_gap_is_measured(tmp_path, saved, out, held):
    base = save_family(tmp_path / "base", "qwen3")
    narrow = widen_module(load_module(base, "base", base_weights=held))
    trained = logprobs(save_checkpoint(saved, narrow, base, lora=LORA, base_weights=held))
    assert export_checkpoint(saved, out).rounding is None
    assert gap(logprobs(load_plain(out)), trained) < 1e-4
    exported = export_checkpoint(saved, tmp_path / "adapter", merged=False)
    on_original = gap(on_base(base, tmp_path / "adapter"), trained)
    assert exported.logprob_gap < 1e-4 and 1e-3 < on_original / 2 < exported.rounding.gap < on_original * 2


def test_old_and_new_readers_render_the_prompt_that_was_trained_on(base, saved, out):
    save_checkpoint(saved, load_plain(base), base)
    template = "{{ greeting }}" + CHATML.replace("<|im_end|>", "<|endoftext|>")
    export_checkpoint(saved, out, chat_template=template, chat_template_kwargs={"greeting": "Hail."})
    chat = chat_format(saved, "base", template, {"greeting": "Hail."})
    tool = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": "hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "1"},
    ]
    expected = chat.decode(chat.render(messages, [tool]))
    assert expected.startswith("Hail.") and "Adds." in expected
    tokenizer = AutoTokenizer.from_pretrained(out)
    for each in (None, read(out / "tokenizer_config.json")["chat_template"]):
        options = {"chat_template": each, "add_generation_prompt": True, "tokenize": False}
        assert tokenizer.apply_chat_template(messages, tools=[tool], **options) == expected
    assert GenerationConfig.from_pretrained(out).eos_token_id == [2, 0]


def test_a_base_that_has_changed_is_refused_and_one_that_is_gone_is_done_without(base, saved, out):
    trained = logprobs(save_checkpoint(saved, load_plain(base), base))
    edit(base / "config.json", rms_norm_eps=0.01)
    with pytest.raises(CoppiceError, match="logprobs differ"):
        export_checkpoint(saved, out)
    (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens(["<new>"])
    tokenizer.save_pretrained(base)
    with pytest.raises(CoppiceError, match="its folder has changed"):
        export_checkpoint(saved, out)
    shutil.rmtree(base)
    assert export_checkpoint(saved, out).lineage.lost == str(base)
    assert gap(logprobs(load_plain(out)), trained) < 1e-4
