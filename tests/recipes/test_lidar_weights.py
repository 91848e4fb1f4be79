"""The detectors compute with a reference's weights what the reference's layers compute."""

import pytest
import torch

from tests.recipes.lidar_references import mmdetection3d_3dssd, openpcdet_pointpillars
from zerotrain.errors import InputError
from zerotrain.recipes.pointpillars import PointPillars
from zerotrain.recipes.ssd3d import SSD3D


@pytest.fixture(scope="module")
def pillars():
    torch.manual_seed(0)
    return openpcdet_pointpillars()


@pytest.fixture(scope="module")
def ssd():
    torch.manual_seed(0)
    return mmdetection3d_3dssd()


def filled(model, reference, **beside):
    model.load_state_dict(model.convert_weights(reference.state_dict(), beside), strict=True)
    return model.eval()


@torch.no_grad()
def test_openpcdets_pointpillars(pillars, caplog):
    model = filled(PointPillars(), pillars)
    slots = torch.randn(5, 32, 10)
    image = torch.randn(1, 64, 16, 8)
    expected = pillars.vfe.pfn_layers[0](slots.flatten(0, 1))
    torch.testing.assert_close(model.encoder(slots), expected.relu().view(5, 32, 64).amax(dim=1))

    [found] = model.head(model.backbone(image))
    scales = []
    for block, deblock in zip(pillars.backbone_2d.blocks, pillars.backbone_2d.deblocks, strict=True):
        scales.append(deblock(image := block(image)))
    for ours, layer in zip(vars(found).values(), pillars.dense_head, strict=True):
        torch.testing.assert_close(ours, layer(torch.cat(scales, dim=1)).permute(0, 2, 3, 1).reshape(8 * 4 * 6, -1))

    assert not caplog.text
    with pytest.raises(InputError, match=r"do not record their classes.*changed_geometry"):
        filled(PointPillars(["Cyclist", "Car", "Pedestrian"]), pillars)
    filled(PointPillars(["Car", "Pedestrian", "Bike"], anchors=dict(Bike=dict(size=[2, 1, 2], bottom=0))), pillars)
    assert "do not record their classes" in caplog.text


@torch.no_grad()
@pytest.mark.parametrize("meta", [dict(mmengine_version="0.10.4a1b2c3d"), dict(mmdet3d_version="1.0.0rc4+c9ad6fd")])
def test_mmdetection3ds_3dssd(ssd, meta):
    model = filled(SSD3D(), ssd, meta=meta)
    theirs = ssd.bbox_head
    groups = [level.group for level in model.backbone.levels] + [model.head.group]
    for group, abstraction in zip(groups, [*ssd.backbone.SA_modules, theirs.vote_aggregation], strict=True):
        for branch, mlp in zip(group.branches, abstraction.mlps, strict=True):
            rows = torch.randn(7, mlp.layer0.conv.in_channels)
            torch.testing.assert_close(branch.layers(rows).relu(), mlp(rows[..., None, None]).flatten(1))
    for ours, layers in [
        *zip((level.fuse for level in model.backbone.levels), ssd.backbone.aggregation_mlps, strict=True),
        (model.head.shift, theirs.vote_module),
        (model.head.shared, theirs.conv_pred[:1]),
        (model.head.classify, theirs.conv_pred[1:3]),
        (model.head.regress, theirs.conv_pred[3:]),
    ]:
        rows = torch.randn(7, ours[0].in_features)
        torch.testing.assert_close(ours(rows), layers(rows[..., None]).flatten(1))


@pytest.mark.parametrize(
    ("beside", "cause"),
    [
        (dict(meta=dict(mmdet3d_version="0.17.1+4f7a1b2")), r"from mmdetection3d 0\.17\.1"),
        (dict(meta=dict(mmcv_version="1.3.8", epoch=72)), "no `meta` in the file tells"),
        (dict(meta=None), "no `meta` in the file tells"),
        ({}, "no `meta` in the file tells"),
    ],
)
def test_3dssd_that_may_have_the_old_boxes_is_refused_until_the_user_vouches_for_it(ssd, beside, cause):
    with pytest.raises(InputError, match=rf"{cause}.*model\.assume_mmdet3d_1=True"):
        SSD3D().convert_weights(ssd.state_dict(), beside)
    model = filled(SSD3D(assume_mmdet3d_1=True), ssd, **beside)
    assert torch.equal(model.head.regress[3].bias, ssd.bbox_head.conv_pred.conv_reg.bias)


def test_other_names_are_not_claimed(pillars, ssd):
    for model, other in ((PointPillars(), ssd), (SSD3D(), pillars)):
        assert model.convert_weights(model.state_dict(), {}) is None
        assert model.convert_weights(other.state_dict(), {}) is None
