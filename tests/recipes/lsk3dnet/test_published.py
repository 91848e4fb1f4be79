"""The authors' checkpoints, against their network on a dense grid."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from zerotrain.errors import InputError
from zerotrain.perception.ops.normals import scrambled_normals
from zerotrain.recipes.lsk3dnet import LSK3DNet, SemanticKitti

WIDTH = 4
KERNEL = 3
GRID = (8, 12, 4)
SCALES = (2, 4)
SETTINGS = dict(num_labels=20, point_range=[0, 0, 0, *GRID], grid=GRID, scales=SCALES, width=WIDTH, kernel_size=KERNEL)


def mean(rows, groups):
    return torch.stack([rows[groups == group].mean(0) for group in groups.unique()])


class Authors:
    """The network as plain functions, which make a tensor when they first use its published name."""

    def __init__(self, spconv="2.1"):
        torch.manual_seed(0)
        self.spconv = spconv
        self.tensors = {}

    def tensor(self, name, *shape):
        return self.tensors.setdefault(name, torch.randn(shape) / 2)

    def linear(self, name, x, outputs=WIDTH):
        return F.linear(x, self.tensor(f"{name}.weight", outputs, x.shape[1]), self.tensor(f"{name}.bias", outputs))

    def norm(self, name, x):
        centre, weight, bias = (self.tensor(f"{name}.{key}", x.shape[1]) for key in ("running_mean", "weight", "bias"))
        self.tensors[f"{name}.num_batches_tracked"] = torch.tensor(7)
        return F.batch_norm(
            x, centre, self.tensors.setdefault(f"{name}.running_var", torch.rand(len(bias)) + 0.5), weight, bias
        )

    def convolve(self, name, x, cells):
        """spconv's grid is (z, y, x). torch's kernels are (out, in, z, y, x)."""
        if self.spconv == "2.1":
            kernel = torch.einsum("zyxoi->oizyx", self.tensor(f"{name}.weight", *[KERNEL] * 3, WIDTH, WIDTH))
        else:
            kernel = torch.einsum("ozyxi->oizyx", self.tensor(f"{name}.weight", WIDTH, *[KERNEL] * 3, WIDTH))
        dense = torch.zeros(WIDTH, *GRID[::-1])
        where = (slice(None), *cells.flip(1).T)
        dense[where] = x.T
        return F.conv3d(dense, kernel, padding=KERNEL // 2)[where].T

    def block(self, name, x, cells):
        shortcut = x @ self.tensor(f"{name}.layers_in.0.weight", WIDTH, 1, 1, 1, WIDTH).view(WIDTH, WIDTH)
        x = F.leaky_relu(self.norm(f"{name}.layers.1", self.convolve(f"{name}.layers.0", x, cells)), 0.1)
        x = self.norm(f"{name}.layers.4", self.convolve(f"{name}.layers.3", x, cells))
        return F.leaky_relu(x + self.norm(f"{name}.layers_in.1", shortcut), 0.1)

    def branch(self, name, x, cells):
        def active(layer, rows, outputs=WIDTH):
            return F.leaky_relu(self.linear(f"{name}.{layer}", rows, outputs), 0.1)

        groups = (cells // 2).unique(dim=0, return_inverse=True)[1]
        around = self.norm(f"{name}.PPmodel.2", active("PPmodel.0", mean(x, groups), WIDTH // 2))
        around = active("PPmodel.6", self.norm(f"{name}.PPmodel.5", active("PPmodel.3", around, WIDTH // 2)))
        joined = torch.cat([active("layer_in.0", x), around[groups]], 1)
        return self.linear(f"{name}.layer_out.2", active("layer_out.0", joined))

    def __call__(self, points, normals):
        xyz = points[:, :3]
        embed = "voxel_3d_generator.PPmodel"
        cells, group_indices = xyz.long().unique(dim=0, return_inverse=True)
        x = self.norm(
            f"{embed}.0", torch.cat([points, xyz - mean(xyz, group_indices)[group_indices], xyz.frac(), normals], 1)
        )
        for index in (1, 4):
            x = self.norm(f"{embed}.{index + 1}", self.linear(f"{embed}.{index}", x)).relu()
        x = mean(self.linear(f"{embed}.7", x), group_indices)
        branches = []
        for stage, scale in enumerate(SCALES):
            convolved = self.block(f"spv_enc.{stage}.v_enc.1", self.block(f"spv_enc.{stage}.v_enc.0", x, cells), cells)
            branch = self.branch(f"spv_enc.{stage}.p_enc", x + convolved, cells)[group_indices]
            convolved = convolved[group_indices]
            cells, group_indices = (xyz / scale).long().unique(dim=0, return_inverse=True)
            x = mean(branch + convolved, group_indices)
            branches.append(mean(branch, group_indices)[group_indices])
        return self.linear("classifier.2", self.linear("classifier.0", torch.cat(branches, 1), 128).relu(), 20)


def scan():
    return torch.rand(150, 4, generator=torch.Generator().manual_seed(1)) * torch.tensor([*GRID, 1])


@pytest.mark.parametrize("spconv", ["2.1", "2.3"])
@torch.no_grad()
def test_converted_weights_give_the_logits_of_the_authors_network(spconv):
    authors = Authors(spconv)
    model = LSK3DNet(**SETTINGS).eval()
    logits = []
    batch = {"points": scan(), "normals": torch.randn(150, 3), "sizes": [150]}
    expected = authors(batch["points"], batch["normals"])
    model.load_state_dict(model.convert_weights(authors.tensors, {}))
    model.classifier.register_forward_hook(lambda module, inputs, output: logits.append(output))
    model.predict(batch)
    torch.testing.assert_close(logits[0], expected, atol=1e-4, rtol=1e-4)


def test_our_own_weights_are_left_alone():
    model = LSK3DNet(**SETTINGS)
    assert model.convert_weights(model.state_dict(), {}) is None


@pytest.mark.parametrize(
    ("layer", "shape"), [("layers.0", [3] * 5), ("layers.0", [9, 9, 5, 4, 4]), ("layers_in.0", [4, 1, 1, 1, 6])]
)
def test_a_kernel_whose_order_cannot_be_told_is_refused(layer, shape):
    with pytest.raises(InputError, match=f"{layer}.weight has the shape"):
        LSK3DNet(**SETTINGS).convert_weights({f"spv_enc.0.v_enc.0.{layer}.weight": torch.ones(shape)}, {})


def test_the_data_sets_give_the_authors_normals_on_request(tmp_path):
    (tmp_path / "sequences/08/velodyne").mkdir(parents=True)
    (tmp_path / "sequences/08/labels").mkdir()
    scan().numpy().tofile(tmp_path / "sequences/08/velodyne/0.bin")
    np.full(150, 40, np.uint32).tofile(tmp_path / "sequences/08/labels/0.label")
    settings = dict(root=str(tmp_path), split="val", normals="scrambled")
    for scans in (SemanticKitti(**settings), SemanticKitti.for_inputs(None, **settings)):
        np.testing.assert_array_equal(scans[0]["normals"], scrambled_normals(scan()[:, :3].numpy()))
    with pytest.raises(InputError, match="normals must be one of"):
        SemanticKitti(str(tmp_path), normals="theirs")
