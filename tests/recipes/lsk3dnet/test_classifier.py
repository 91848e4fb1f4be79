import torch
from torch import nn

from zerotrain.recipes.lsk3dnet.geometry import Pyramid
from zerotrain.recipes.lsk3dnet.layers import Classifier


def test_it_equals_its_layers_on_the_joined_branches():
    torch.manual_seed(0)
    pyramid = Pyramid([0, 0, 0, 1, 1, 1], [8, 8, 8], [2, 3, 4], kernel_size=3)
    _, levels = pyramid.build(torch.rand(60, 4), torch.rand(60, 3), [25, 35])
    branches = [torch.randn(len(level.pooled.cells), 4, dtype=torch.float64, requires_grad=True) for level in levels]
    classifier = Classifier(12, 7, 5).double()
    joined = torch.cat([branch[level.pooled.owner] for branch, level in zip(branches, levels, strict=True)], dim=1)
    logits = classifier(branches, levels), nn.Sequential.forward(classifier, joined)
    torch.testing.assert_close(*logits)
    leaves = [*branches, *classifier.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), leaves) for each in logits))
