import numpy as np
import torch

from rollouts.modeling.attention import Path
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.loading import load_module
from trainer.learner.offloading import offloaded_activations


def test_gradients_are_the_same_from_the_copies(tiny_model):
    model = LanguageModel(load_module(tiny_model, "tiny"), "tiny")
    tokens, paths = list(range(5, 70)), [Path(np.arange(65), 0)]
    kept = model.hidden(tokens, paths)
    with offloaded_activations():
        offloaded = model.hidden(tokens, paths)
    found, expected = (
        torch.autograd.grad(each[:, 0].sum(), list(model.module.parameters())) for each in (offloaded, kept)
    )
    torch.testing.assert_close(found, expected)


def test_activations_are_copied_and_weights_and_masks_are_not():
    weight, mask = torch.nn.Parameter(torch.ones(3, 3)), torch.zeros(3, 16)[:, :3]
    activation = weight * 2
    with offloaded_activations():
        product = activation @ weight.T
        masked = product * mask
    assert product.grad_fn._saved_self.data_ptr() != activation.data_ptr()
    assert product.grad_fn._saved_mat2.data_ptr() == weight.data_ptr()
    assert masked.grad_fn._saved_other.stride() == (16, 1)
