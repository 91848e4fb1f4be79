"""The one way in which a command writes files, so that it destroys none. docs/outputs.md has the rules."""

from zerotrain.outputs.files import file_name, replacing, set_aside
from zerotrain.outputs.folder import OutputFolder, Purpose, check_target, declared_names, in_the_way
from zerotrain.outputs.protection import Inputs, named_paths, refuse_if_protected

__all__ = [
    "Inputs",
    "OutputFolder",
    "Purpose",
    "check_target",
    "declared_names",
    "file_name",
    "in_the_way",
    "named_paths",
    "refuse_if_protected",
    "replacing",
    "set_aside",
]
