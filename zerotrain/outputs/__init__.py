"""The one way in which a command writes files, so that it destroys none. docs/reference/outputs.md has the rules."""

from zerotrain.outputs.files import aside_name, checksum, file_name, files_under, replacing, seen_from, set_aside
from zerotrain.outputs.folder import OutputFolder, Purpose, declared_names, in_the_way
from zerotrain.outputs.protection import Inputs, named_paths, refuse_if_protected

__all__ = [
    "Inputs",
    "OutputFolder",
    "Purpose",
    "aside_name",
    "checksum",
    "declared_names",
    "file_name",
    "files_under",
    "in_the_way",
    "named_paths",
    "refuse_if_protected",
    "replacing",
    "seen_from",
    "set_aside",
]
