"""Every architecture by name, and those that CI runs."""

from tests.zoo import from_timm, from_torchvision, from_transformers

LISTED = [*from_transformers.ARCHITECTURES, *from_timm.ARCHITECTURES, *from_torchvision.ARCHITECTURES]
CATALOGUE = {architecture.name: architecture for architecture in LISTED}
