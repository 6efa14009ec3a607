"""Checkpoints whose update is random, written by transformers and peft alone. They take no training."""

import peft
import torch
from transformers import AutoTokenizer

from trainer.store.manifest import OPTIMIZER_FILE, Manifest, write_manifest

IDS = torch.arange(20, 40)[None]


@torch.no_grad()
def logprobs(module):
    return module.eval()(input_ids=IDS).logits[0].float().log_softmax(-1)


def gap(one, other):
    return (one - other).abs().max().item()


@torch.no_grad()
def save_checkpoint(folder, module, model, *, lora=None, base_weights="float32"):
    """`module` holds the weights of the folder `model`. Returns it updated, with any adapter merged."""
    torch.manual_seed(len(str(folder.name)))
    if lora:
        module = peft.get_peft_model(module, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
        module.peft_config["default"].base_model_name_or_path = str(model)
    for weight in module.parameters():
        if weight.requires_grad:
            weight += torch.randn_like(weight) * 0.02
    module.save_pretrained(folder, **{"save_embedding_layers": False} if lora else {})
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    (folder / OPTIMIZER_FILE).touch()
    write_manifest(folder, Manifest(1, str(model), None, 0, None, base_weights=base_weights))
    if lora:
        module = module.merge_and_unload()
        vars(module).pop("peft_config", None)
    return module.requires_grad_()
