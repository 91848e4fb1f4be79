"""Reads a folder of `torch.distributed.checkpoint`. Its own reader unpickles the metadata with no limits."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import GIB, Limit, check_expansion, check_file, inside
from zerotrain.weights.pickles import Unpickler, check_pickle, load_torch_bytes
from zerotrain.weights.stored import TENSOR_NAME, Stored, Tensors

METADATA = ".metadata"
METADATA_SIZE = Limit("the metadata of a distributed checkpoint", 4 * GIB)


class _Place(NamedTuple):
    path: Path
    offset: int
    length: int


class _Chunk(NamedTuple):
    """The part of a tensor that one rank saved."""

    sizes: tuple[int, ...]
    offsets: Any
    place: _Place


def read_distributed(folder: Path) -> Tensors:
    path = folder / METADATA
    try:
        size = check_file(path, METADATA_SIZE)
        with path.open("rb") as file:
            check_pickle(file, size, path)
            file.seek(0)
            metadata = Unpickler(file).load().state
        places = _places(folder, metadata["storage_data"])
        held = sum(shard.stat().st_size for shard in {place.path for place in places.values()})
        stored = {}
        numbers = 0
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.state and "chunks" in entry.state:
                TENSOR_NAME.check(len(name.encode()), f"A name in {path}")
                shape = _counts(entry.state["size"])
                chunks = [_chunk(name, chunk.state, places) for chunk in entry.state["chunks"]]
                stored[name] = Stored(shape, functools.partial(_joined, folder, name, shape, chunks))
                numbers += math.prod(shape)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is damaged, or is not torch's: {type(error).__name__}: {error}") from None
    check_expansion(numbers, held, path)
    return Tensors(stored)


def _places(folder: Path, storage_data: Any) -> dict[Any, _Place]:
    named = functools.cache(lambda name: inside(folder, name, folder / METADATA))
    places = {}
    for key, record in storage_data.items():
        state = record.state
        path = named(state["relative_path"])
        offset, length = _counts([state["offset"], state["length"]])
        place = _Place(path, offset, length)
        if not place.path.is_file() or place.path.stat().st_size < place.offset + place.length:
            raise InputError(
                f"{place.path} is missing or cut short. The folder needs the files of every rank that saved it."
            )
        places[key.state["fqn"], key.state.get("offset")] = place
    return places


def _chunk(name: str, state: Any, places: dict[Any, _Place]) -> _Chunk:
    return _Chunk(_counts(state["sizes"]), state["offsets"], places[name, state["offsets"]])


def _counts(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("a size or an offset is no count")
    return tuple(values)


def _joined(folder: Path, name: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> torch.Tensor:
    if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(shape):
        raise InputError(
            f"{folder} holds only a part of {name}. Save the checkpoint again, with all ranks taking part."
        )
    whole = None
    for sizes, offsets, place in chunks:
        with place.path.open("rb") as file:
            file.seek(place.offset)
            content = file.read(place.length)
        try:
            part = load_torch_bytes(content, name)
            if whole is None:
                whole = part.new_zeros(shape)
            region = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
            whole[region] = part
        except Exception:
            raise InputError(
                f"{name} in {place.path} is damaged, or was saved with compression or in another format. For those, "
                "convert the folder with torch.distributed.checkpoint.format_utils first."
            ) from None
    return torch.empty(shape) if whole is None else whole
