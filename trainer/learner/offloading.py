"""Keeps a forward pass's activations in main memory until the backward pass needs them."""

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


def offloaded_activations() -> saved_tensors_hooks:
    """torch's `save_on_cpu` would also copy weights and masks, which frees nothing and drops a mask's padding."""
    return saved_tensors_hooks(_put_away, lambda saved: saved[0].to(saved[1], non_blocking=True))


def _put_away(tensor: Tensor) -> tuple[Tensor, torch.device]:
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    if is_weight or not tensor.requires_grad:
        return tensor.detach(), tensor.device
    copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor.detach(), non_blocking=True), tensor.device
