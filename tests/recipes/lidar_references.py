"""Plain torch modules with random weights, which nest and are named as the references' detectors are."""

from collections import OrderedDict
from itertools import pairwise

from torch import nn

from tests.perception.layers.plain import scramble_norms

LEVELS = [
    (1, [(16, 16, 32), (16, 16, 32), (32, 32, 64)], 64),
    (64, [(64, 64, 128), (64, 64, 128), (64, 96, 128)], 128),
    (128, [(128, 128, 256), (128, 192, 256), (128, 256, 256)], 256),
]


def named(**parts):
    return nn.Sequential(OrderedDict(parts))


def openpcdet_pointpillars():
    def normed(layer):
        return [layer, nn.BatchNorm2d(layer.out_channels, 1e-3), nn.ReLU()]

    blocks = nn.ModuleList()
    deblocks = nn.ModuleList()
    for before, width, more, factor in [(64, 64, 3, 1), (64, 128, 5, 2), (128, 256, 5, 4)]:
        blocks.append(nn.Sequential(nn.ZeroPad2d(1), *normed(nn.Conv2d(before, width, 3, 2, bias=False))))
        for _ in range(more):
            blocks[-1].extend(normed(nn.Conv2d(width, width, 3, padding=1, bias=False)))
        deblocks.append(nn.Sequential(*normed(nn.ConvTranspose2d(width, 128, factor, factor, bias=False))))
    encoder = named(linear=nn.Linear(10, 64, bias=False), norm=nn.BatchNorm1d(64, 1e-3))
    head = named(conv_cls=nn.Conv2d(384, 18, 1), conv_box=nn.Conv2d(384, 42, 1), conv_dir_cls=nn.Conv2d(384, 12, 1))
    model = named(
        vfe=named(pfn_layers=nn.ModuleList([encoder])),
        backbone_2d=named(blocks=blocks, deblocks=deblocks),
        dense_head=head,
    )
    model.register_buffer("global_step", encoder.norm.num_batches_tracked.new_zeros(1))
    return scramble_norms(model).eval()


def mmdetection3d_3dssd():
    def block(before, after, axes=1, eps=1e-3):
        convolution, norm = (nn.Conv1d, nn.BatchNorm1d) if axes == 1 else (nn.Conv2d, nn.BatchNorm2d)
        return named(conv=convolution(before, after, 1), bn=norm(after, eps), activate=nn.ReLU())

    def stack(*widths, axes=1):
        return named(**{f"layer{i}": block(*pair, axes) for i, pair in enumerate(pairwise(widths))})

    def abstraction(channels, branches):
        return named(mlps=nn.ModuleList(stack(3 + channels, *widths, axes=2) for widths in branches))

    backbone = named(
        SA_modules=nn.ModuleList(abstraction(channels, branches) for channels, branches, _ in LEVELS),
        aggregation_mlps=nn.ModuleList(block(sum(w[-1] for w in ws), fused, eps=1e-5) for _, ws, fused in LEVELS),
    )
    head = named(
        vote_module=named(vote_conv=nn.Sequential(block(256, 128)), conv_out=nn.Conv1d(128, 3, 1)),
        vote_aggregation=abstraction(256, [(256, 256, 512), (256, 512, 1024)]),
        conv_pred=named(
            shared_convs=stack(1536, 512, 128),
            cls_convs=stack(128, 128),
            conv_cls=nn.Conv1d(128, 1, 1),
            reg_convs=stack(128, 128),
            conv_reg=nn.Conv1d(128, 30, 1),
        ),
    )
    return scramble_norms(named(backbone=backbone, bbox_head=head)).eval()
