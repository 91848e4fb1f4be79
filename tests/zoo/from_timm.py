"""The architectures of timm."""

import functools

from tests.zoo import tasks
from tests.zoo.architecture import Architecture

_FLAT = dict(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2, drop_path_rate=0.1)
_ONES, _WIDTHS, _HEADS = (1, 1, 1, 1), (8, 16, 24, 32), (1, 2, 2, 4)
_PYRAMID = dict(depths=_ONES, embed_dims=_WIDTHS, num_heads=_HEADS, drop_path_rate=0.1)
_STAGED = dict(depths=_ONES, dims=_WIDTHS, drop_path_rate=0.1)

# By family: the name, the registered model or its class, the side of its pictures, and its own settings.
# fmt: off
_TABLE = {
    "vision": [
        ("vit", "vit_tiny_patch16_224", 32, _FLAT),
        ("deit", "deit_tiny_distilled_patch16_224", 32, _FLAT),
        ("vit_relpos", "vit_relpos_small_patch16_224", 32, _FLAT | dict(rel_pos_dim=16, shared_rel_pos=True)),
        ("eva02", "eva02_tiny_patch14_224", 32, _FLAT),
        ("cait", "cait_xxs24_224", 32, _FLAT),
        ("xcit", "xcit_nano_12_p8_224", 32, _FLAT),
        ("convit", "convit_tiny", 32, _FLAT | dict(embed_dim=8, num_heads=4, local_up_to_layer=1)),
        ("swin", "swin_tiny_patch4_window7_224", 32,
            dict(img_size=32, embed_dim=16, depths=(2, 2), num_heads=(2, 2), window_size=4)),
        # In eval mode these two keep a cache that they made from their weights.
        ("levit", "levit_128s", 64,
            dict(img_size=64, embed_dim=(16, 32), key_dim=8, depth=(1, 1), num_heads=(2, 2))),
        ("tiny_vit", "tiny_vit_5m_224", 64, _PYRAMID | dict(window_sizes=(2, 2, 2, 2))),
        ("pvt_v2", "pvt_v2_b0", 64, _PYRAMID),
        ("twins", "twins_svt_small", 64, _PYRAMID | dict(img_size=64, depths=(2, 1, 1, 1), wss=(4, 4, 2, 2))),
        # Its blocks share their stage's position encoders.
        ("coat", "coat_lite_tiny", 64, dict(img_size=64, embed_dims=_WIDTHS, serial_depths=(2, 1, 1, 1))),
        ("davit", "davit_tiny", 64, _PYRAMID | dict(window_size=2)),
        ("pit", "pit_ti_224", 32, dict(img_size=32, base_dims=(8, 8, 8), depth=(1, 1, 1), heads=(1, 2, 4))),
        ("nest", "Nest", 32, dict(img_size=32, embed_dims=(8, 16, 32), num_heads=(1, 2, 2), depths=(1, 1, 1))),
        ("mixer", "MlpMixer", 32, dict(img_size=32, patch_size=8, embed_dim=32, num_blocks=2)),
        ("hiera", "Hiera", 64, dict(img_size=(64, 64), embed_dim=8, stages=_ONES)),
        ("poolformer", "MetaFormer", 64, _STAGED),
    ],
    "convolutional": [
        ("convnext_v2", "convnextv2_atto", 64, _STAGED),
        ("mambaout", "mambaout_femto", 64, _STAGED),
        ("edgenext", "edgenext_xx_small", 64, _STAGED | dict(depths=(1, 2, 1, 1))),
        ("focalnet", "FocalNet", 64, dict(embed_dim=8, depths=_ONES)),
        ("nfnet", "test_nfnet", 64, {}),
        ("efficientnet_evonorm", "test_efficientnet_evos", 64, {}),
        ("byobnet", "test_byobnet", 64, {}),
        ("resnet_v2", "ResNetV2", 32, dict(layers=(1, 1), channels=(128, 128), stem_chs=32)),
        ("repvit", "RepVit", 32, dict(embed_dim=(16, 32), depth=(2, 1))),
    ],
    "recurrent": [
        ("sequencer", "sequencer2d_s", 28,
            dict(layers=(1, 1), patch_sizes=(7, 2), embed_dims=(16, 16), hidden_sizes=(8, 8), mlp_ratios=(2, 2))),
    ],
}
# fmt: on


def _make(settings, constructor):
    return constructor(num_classes=tasks.CLASSES, drop_rate=0.1, **settings)


ARCHITECTURES = [
    Architecture(name, family, f"timm.models:{source}", functools.partial(_make, settings), tasks.classifying(px, px))
    for family, rows in _TABLE.items()
    for name, source, px, settings in rows
]
