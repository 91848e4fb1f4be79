"""The files of a model or a tokenizer, on the hub or in a folder. Every `from_pretrained` is called through this."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from zerotrain.config.checking import check_section
from zerotrain.config.tokenizer import HUB_KEYS
from zerotrain.errors import InputError, require
from zerotrain.inputs.untrusted import MIB, Limit, check_depth, inside, read_bytes
from zerotrain.weights.files import INDEX
from zerotrain.weights.pickles import can_be_mapped

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
MODEL_JSON = Limit("a JSON file of a Hugging Face folder", 256 * MIB)
_TOKENS = ("tokenizer.json", "vocab.json", "added_tokens.json", "special_tokens_map.json")
# The keys under which these files name others.
_NAMING = {
    "config.json": ("configuration_files", "transformers_weights"),
    "generation_config.json": (),
    "tokenizer_config.json": ("fast_tokenizer_files",),
}
# The files that transformers unpickles, and those that it takes in their place.
_WEIGHTS = {"pytorch_model*.bin": "model*.safetensors", "adapter_model.bin": "adapter_model.safetensors"}


@dataclass(frozen=True)
class Repository:
    """`name` is a folder, or a model on the hub. The other fields are those of `from_pretrained`."""

    name: str
    revision: str | None = None
    subfolder: str | None = None
    cache_dir: str | None = None
    token: bool | str | None = field(default=None, repr=False)
    local_files_only: bool = False
    force_download: bool = False
    proxies: dict[str, str] | None = field(default=None, repr=False)
    # With None, the library would ask on the terminal of each rank.
    trust_remote_code: bool = False
    code_revision: str | None = None

    @classmethod
    def from_keys(cls, values: Mapping[str, Any], key: str) -> Self:
        """`key` is the place of `values` in the config."""
        given = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
        repository = check_section(cls, {name: value for name, value in given.items() if value is not None}, key)
        if repository.revision not in (None, "main") and Path(repository.location).is_dir():
            raise InputError(
                f"{key}.revision chooses a version on the hub, and {repository.name} is a folder. "
                f"Give the folder of that version, and set {key}.revision=None."
            )
        return repository

    @property
    def location(self) -> str:
        folder = Path(self.name).expanduser()
        return str(folder) if folder.is_dir() else self.name

    @property
    def top(self) -> Self:
        return replace(self, subfolder=None)

    def load(self, kind: str | type, **arguments: Any) -> Any:
        """`kind` is a class with a `from_pretrained`, or its name in transformers."""
        cls: Any = transformers_class(kind) if isinstance(kind, str) else kind
        class_name = kind if isinstance(kind, str) else kind.__name__
        arguments = self._file_arguments() | arguments
        if class_name.startswith("Auto"):
            # Only these classes look for code, and the others warn of these keys or refuse them.
            arguments |= self._code_arguments()
        folder = Path(self.location, arguments.get("subfolder", ""))
        if folder.is_dir():
            _check_folder(folder, class_name, arguments.get("use_safetensors"))
        with self._explaining(class_name):
            return cls.from_pretrained(self.location, **arguments)

    def own_class(self, reference: str) -> Any:
        """A class from the repository's own code, as an entry of its config's `auto_map` names it."""
        dynamic = require("transformers.dynamic_module_utils", "huggingface")
        with self._explaining(reference):
            return dynamic.get_class_from_dynamic_module(
                reference, self.location, code_revision=self.code_revision, **self._file_arguments()
            )

    def find(self, file: str) -> Path | None:
        """Where one of its files lies on this machine, if it has that file."""
        hub = require("transformers.utils", "huggingface")
        try:
            found = hub.cached_file(self.location, file, **self._file_arguments())
        except OSError:
            return None
        return Path(found) if found else None

    def _file_arguments(self) -> dict[str, Any]:
        arguments = {key: getattr(self, key) for key in HUB_KEYS if key not in ("trust_remote_code", "code_revision")}
        if self.cache_dir:
            arguments["cache_dir"] = str(Path(self.cache_dir).expanduser())
        return {key: value for key, value in arguments.items() if value is not None}

    def _code_arguments(self) -> dict[str, Any]:
        if self.code_revision is None:
            return {"trust_remote_code": self.trust_remote_code}
        return {"trust_remote_code": self.trust_remote_code, "code_revision": self.code_revision}

    @contextlib.contextmanager
    def _explaining(self, class_name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, RecursionError) as error:
            if "trust_remote_code" in str(error) and not self.trust_remote_code:
                raise self.needs_trust() from None
            message = f'{class_name} cannot load "{self.name}"'
            if self.revision:
                message += f', revision "{self.revision}"'
            if self.subfolder:
                message += f', subfolder "{self.subfolder}"'
            first_line = str(error).strip().splitlines()[0]
            message += f": {first_line}"
            if not isinstance(error, ImportError):
                message += "\nGive a model's name on the Hugging Face hub, or a folder that save_pretrained wrote."
            raise InputError(message) from None

    def needs_trust(self) -> InputError:
        return InputError(
            f"{self.name} comes with code of its own. If you have read it and trust it, set trust_remote_code=True "
            "beside its name."
        )


def load_tokenizer(tokenizer: str | Mapping[str, Any] | Repository) -> Any:
    """`tokenizer` is a name, or a dict of a `name` and the keys that choose its files."""
    if isinstance(tokenizer, Repository):
        repository = tokenizer
    else:
        keys = tokenizer if isinstance(tokenizer, Mapping) else {"name": tokenizer}
        repository = Repository.from_keys(keys, "tokenizer")
    if repository.subfolder and not any(map(repository.find, _TOKENIZER_FILES)):
        # Several models often share the tokenizer at the top. The library would make an empty one from their config.
        return repository.load("AutoTokenizer", subfolder="")
    return repository.load("AutoTokenizer")


def transformers_class(name: str) -> Any:
    cls = getattr(require("transformers", "huggingface"), name, None)
    if cls is None:
        raise InputError(f'transformers has no class {name}. Set model.architecture, such as "AutoModelForCausalLM".')
    return cls


def _check_folder(folder: Path, class_name: str, use_safetensors: bool | None) -> None:
    """Check the files that this class of transformers reads, here and in an adapter's base. It knows no limits."""
    for place in filter(None, [folder, _local_base(folder)]):
        for name, keys in _NAMING.items():
            content = _content(place / name, MODEL_JSON)
            for key in keys:
                _check_names(content.get(key), place / name)
        if class_name.endswith("Tokenizer"):
            for name in _TOKENS:
                _text(place / name, MODEL_JSON)
        elif not class_name.endswith("Config"):
            _check_weights(place, use_safetensors)


def _check_weights(folder: Path, use_safetensors: bool | None) -> None:
    for index in folder.glob("[!.]*.index*.json"):
        files = _content(index, INDEX).get("weight_map")
        if isinstance(files, dict):
            _check_names(list(files.values()), index)
    for pickled, preferred in _WEIGHTS.items():
        if use_safetensors is False or not any(folder.glob(preferred)):
            for path in folder.glob(pickled):
                _check_pickled(path)


def _local_base(folder: Path) -> Path | None:
    """The folder of an adapter's base. It names a model, as a name on the hub does, and so may lie anywhere."""
    base = _content(folder / "adapter_config.json", MODEL_JSON).get("base_model_name_or_path")
    if isinstance(base, str) and os.path.isdir(base):  # noqa: PTH112
        return Path(base)
    return None


def _check_pickled(path: Path) -> None:
    if not can_be_mapped(path) and zipfile.is_zipfile(path):
        raise InputError(f"{path} is compressed, and transformers would misread it. Save it again with torch.save.")


def _text(path: Path, limit: Limit) -> str:
    """The library has its own words for a file that is missing or garbled."""
    try:
        text = read_bytes(path, limit).decode(errors="replace")
    except OSError:
        return ""
    check_depth(text, path)
    return text


def _content(path: Path, limit: Limit) -> dict[str, Any]:
    try:
        content = json.loads(_text(path, limit))
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _check_names(names: Any, named_by: Path) -> None:
    listed = names if isinstance(names, list | dict) else [names]
    for name in {name for name in listed if isinstance(name, str)}:
        inside(named_by.parent, name, named_by)
