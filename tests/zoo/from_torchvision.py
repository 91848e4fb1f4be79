"""The architectures of torchvision. Each maker is given `torchvision.models`."""

from torch import nn

from tests.zoo import tasks
from tests.zoo.architecture import Architecture

_OUT = dict(num_classes=tasks.CLASSES)
_AT_64 = _OUT | dict(min_size=64, max_size=64)
_SMALL, _LARGE, _CLIPS = tasks.classifying(32, 32), tasks.classifying(64, 64), tasks.classifying(4, 16, 16)


def _regnet(models):
    blocks = models.regnet.BlockParams([1] * 4, [8, 16, 24, 32], [8] * 4, [1.0] * 4, [2] * 4, se_ratio=0.25)
    return models.RegNet(blocks, stem_width=8, **_OUT)


def _mobilenet_v3(models):
    block = models.mobilenetv3.InvertedResidualConfig
    rows = [(8, 3, 16, 8, False, "RE", 1), (8, 3, 24, 16, True, "HS", 2), (16, 5, 32, 16, True, "HS", 1)]
    return models.MobileNetV3([block(*row, dilation=1, width_mult=1) for row in rows], last_channel=32, **_OUT)


def _efficientnet_v2(models):
    fused, plain = models.efficientnet.FusedMBConvConfig, models.efficientnet.MBConvConfig
    return models.EfficientNet([fused(2, 3, 2, 8, 16, 2), plain(2, 3, 2, 16, 24, 2)], 0.2, last_channel=32, **_OUT)


def _convnext(models):
    stage = models.convnext.CNBlockConfig
    return models.ConvNeXt([stage(8, 16, 2), stage(16, None, 2)], stochastic_depth_prob=0.1, **_OUT)


def _maxvit(models):
    sizes = dict(stem_channels=8, partition_size=2, block_channels=[16, 32], block_layers=[1, 1], head_dim=8)
    return models.MaxVit((32, 32), stochastic_depth_prob=0.1, **sizes, **_OUT)


def _stages(models, **names):
    """A RegNet's stages as a backbone. Those of `block1` to `block4` have 8, 16, 24 and 32 channels."""
    net = _regnet(models)
    layers = nn.ModuleDict([("stem", net.stem), *net.trunk_output.named_children()])
    return models._utils.IntermediateLayerGetter(layers, names)


def _pyramid(models):
    backbone = _stages(models, block4="")
    return models.detection.backbone_utils.BackboneWithFPN(backbone, dict(block2="0", block3="1"), [16, 24], 32)


def _anchors(models, ratios):
    return models.detection.anchor_utils.AnchorGenerator(((8,), (16,), (32,)), (ratios,) * 3)


def _retinanet(models):
    return models.detection.RetinaNet(_pyramid(models), anchor_generator=_anchors(models, (0.5, 1.0, 2.0)), **_AT_64)


def _fcos(models):
    return models.detection.FCOS(_pyramid(models), anchor_generator=_anchors(models, (1.0,)), **_AT_64)


def _ssd(models):
    boxes = models.detection.anchor_utils.DefaultBoxGenerator([[2], [2]])
    head = models.detection.ssd.SSDHead([16, 24], boxes.num_anchors_per_location(), **_OUT)
    return models.detection.ssd.SSD(_stages(models, block2="0", block3="1"), boxes, (64, 64), head=head, **_OUT)


def _fcn(models):
    heads = [models.segmentation.fcn.FCNHead(channels, tasks.CLASSES) for channels in (32, 24)]
    return models.segmentation.FCN(_stages(models, block3="aux", block4="out"), *heads)


def _deeplab_v3(models):
    # DeepLabHead has 256 channels, whatever it is given.
    head = nn.Sequential(models.segmentation.deeplabv3.ASPP(24, (1, 2), 16), nn.Conv2d(16, tasks.CLASSES, 1))
    return models.segmentation.DeepLabV3(_stages(models, block3="out"), head)


def _lraspp(models):
    return models.segmentation.LRASPP(_stages(models, block1="low", block3="high"), 8, 24, inter_channels=16, **_OUT)


def _mvit(models):
    block = models.video.mvit.MSBlockConfig
    blocks = [block(2, 16, width, [3] * 3, [3] * 3, [1, step, step], [1, 2, 2]) for width, step in ((16, 1), (32, 2))]
    habits = dict(residual_pool=True, residual_with_cls_embed=False, rel_pos_embed=True, proj_after_attn=True)
    return models.video.MViT((16, 16), 4, blocks, **habits, **_OUT)


def _raft(models):
    raft = models.optical_flow.raft
    encoder = dict(block=raft.ResidualBlock, layers=(8, 8, 8, 8, 16))
    motion = raft.MotionEncoder(in_channels_corr=18, corr_layers=(8, 8), flow_layers=(8, 8), out_channels=8)
    recurrent = raft.RecurrentBlock(input_size=16, hidden_size=8)
    return raft.RAFT(
        feature_encoder=raft.FeatureEncoder(**encoder, norm_layer=nn.InstanceNorm2d),
        context_encoder=raft.FeatureEncoder(**encoder, norm_layer=nn.BatchNorm2d),
        corr_block=raft.CorrBlock(num_levels=2, radius=1),
        update_block=raft.UpdateBlock(
            motion_encoder=motion, recurrent_block=recurrent, flow_head=raft.FlowHead(in_channels=8, hidden_size=8)
        ),
    )


# By family: the name, the task, and the maker.
_TABLE = {
    "convolutional": [
        ("regnet", _LARGE, _regnet),
        ("densenet", _SMALL, lambda models: models.DenseNet(4, (2, 2), 8, drop_rate=0.1, **_OUT)),
        # Its layers go through torch's activation checkpointing.
        ("densenet_lean", _SMALL, lambda models: models.DenseNet(4, (2, 2), 8, memory_efficient=True, **_OUT)),
        ("shufflenet_v2", _LARGE, lambda models: models.ShuffleNetV2([2, 2, 1], [8, 16, 24, 32, 32], **_OUT)),
        ("mobilenet_v3", _SMALL, _mobilenet_v3),
        ("efficientnet_v2", _SMALL, _efficientnet_v2),
        ("convnext", _SMALL, _convnext),
    ],
    "vision": [
        ("vit_b", _SMALL, lambda models: models.VisionTransformer(32, 8, 2, 2, 32, 48, dropout=0.1, **_OUT)),
        ("swin_t", _SMALL, lambda models: models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], **_OUT)),
        ("maxvit", _SMALL, _maxvit),
    ],
    "detection": [
        ("retinanet", tasks.ANCHORED_BOXES, _retinanet),
        ("fcos", tasks.ANCHORED_BOXES, _fcos),
        ("ssd", tasks.ANCHORED_BOXES, _ssd),
    ],
    "segmentation": [
        ("fcn", tasks.segmenting(64), _fcn),
        ("deeplab_v3", tasks.segmenting(64), _deeplab_v3),
        ("lraspp", tasks.segmenting(64), _lraspp),
    ],
    "video": [
        ("swin3d", _CLIPS, lambda models: models.video.SwinTransformer3d([2] * 3, 8, [2, 1], [2, 2], [2] * 3, **_OUT)),
        ("mvit", _CLIPS, _mvit),
        ("raft", tasks.FLOW, _raft),
    ],
}

ARCHITECTURES = [
    Architecture(name, family, "torchvision:models", make, task)
    for family, rows in _TABLE.items()
    for name, task, make in rows
]
