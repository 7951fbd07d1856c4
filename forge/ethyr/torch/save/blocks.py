"""Large state that grows at one end, and that checkpoints write a block at a time.

A block is named by its contents, and has a file of its own. So a checkpoint writes only the blocks
that are new, and copies of a member share their files.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from forge.core import files
from forge.core.errors import DamagedFileError
from forge.ethyr.torch.save import checkpoint

Arrays = dict[str, np.ndarray]

_NAME, _COLUMNS = "block", "columns"
_BLOCK_BYTES, _MOST_BLOCKS = 2**20, 1024


class Ring:
    """Rows that are numbered as they are added. It holds those from `first` up to `added`.

    Args:
        expected: About how many rows it will hold at once. The system gives it memory only as it
            fills, and it grows if it must.
    """

    def __init__(self, expected: int) -> None:
        self.first = self.added = 0
        self.columns: Arrays = {}
        """Row `i` is at `i % len(column)`."""
        self._expected, self._oldest, self._size = expected, 0, 0
        self._names: dict[int, str] = {}  # Of the full blocks, by their first rows

    def append(self, rows: Mapping[str, np.ndarray]) -> None:
        count = len(next(iter(rows.values())))
        if not self.columns:
            row_bytes = sum(own.itemsize * math.prod(own.shape[1:]) for own in rows.values())
            fewest = max(_BLOCK_BYTES // max(row_bytes, 1), self._expected // _MOST_BLOCKS, 1)
            self._block = min(fewest, self._expected)
        # The block that holds `first` stays whole, so that its file need not be written again.
        start = max(self.first - self.first % self._block, self._oldest)
        if (needed := self.added + count - start) > self._size:
            kept = self.take(np.arange(start, self.added)) if self.columns else {}
            blocks = max(needed * 5 // 4, self._expected) // self._block + 2
            self._size = blocks * self._block
            self.columns = {
                name: np.zeros((self._size, *own.shape[1:]), own.dtype)
                for name, own in rows.items()
            }
            self._put(start, kept)
        self._put(self.added, rows)
        self.added += count

    def _put(self, start: int, rows: Mapping[str, np.ndarray]) -> None:
        for name, values in rows.items():
            self.columns[name][np.arange(start, start + len(values)) % self._size] = values

    def take(self, numbers: np.ndarray) -> Arrays:
        """Copies of the rows with these `numbers`."""
        places = numbers % self._size
        return {name: values.take(places, 0) for name, values in self.columns.items()}

    def state_dict(self) -> dict[str, Any]:
        """Its blocks are views, which are valid until the next `append`."""
        blocks, names = [], {}
        for edge in self._edges() if self.columns else ():
            start, stop = max(edge, self._oldest), min(edge + self._block, self.added)
            rows = slice(place := start % self._size, place + stop - start)
            columns = {name: values[rows] for name, values in self.columns.items()}
            name = self._names.get(start) or _name_of(columns)
            if stop % self._block == 0:
                names[start] = name
            blocks.append({_NAME: name, "start": start, _COLUMNS: columns})
        self._names = names
        return {"first": self.first, "added": self.added, "blocks": blocks}

    def _edges(self) -> range:
        return range(self.first - self.first % self._block, self.added, self._block)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """If blocks lack their columns, it keeps the first unbroken stretch of the others."""
        self.columns, self._names, self._size = {}, {}, 0
        self.first = self.added = self._oldest = state["added"]
        for block in state["blocks"]:
            if block[_COLUMNS] is None:
                if self.columns:
                    break
                continue
            if not self.columns:
                self.first = self.added = self._oldest = block["start"]
            self.append(block[_COLUMNS])
        self.first = min(max(self.first, state["first"]), self.added)


def _name_of(columns: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(columns):
        digest.update(f"{name} {columns[name].dtype} {columns[name].shape}".encode())
        digest.update(columns[name].data)
    return digest.hexdigest()[:24]


def _with_columns(tree: Any, columns_of: Callable[[str, Any], Any]) -> Any:
    """A copy of `tree` in which each block has what `columns_of` makes of its name and columns."""
    if type(tree) is list:
        return [_with_columns(part, columns_of) for part in tree]
    if type(tree) is not dict:
        return tree
    if tree.keys() == {_NAME, "start", _COLUMNS}:
        return tree | {_COLUMNS: columns_of(tree[_NAME], tree[_COLUMNS])}
    return {key: _with_columns(part, columns_of) for key, part in tree.items()}


def without_stored(tree: Any, stored: Collection[str]) -> Any:
    """`tree` without the columns of the blocks that are `stored`, which need not be sent."""
    return _with_columns(tree, lambda name, columns: None if name in stored else columns)


def has_blocks(tree: Any) -> bool:
    names: list[str] = []
    _with_columns(tree, lambda name, _: names.append(name))
    return bool(names)


class BlockFolder:
    """The files of the blocks that the latest checkpoint names."""

    def __init__(self, path: Path) -> None:
        self._path, self._in_use = path, set[str]()
        self.is_damaged = False
        """Whether `filled` has lacked a block."""

    def stored(self) -> frozenset[str]:
        return frozenset(path.stem for path in self._path.glob("*.pth"))

    def store(self, tree: Any) -> Any:
        """Write the blocks of `tree` that have columns, and return it without them."""
        self._in_use, written = set(), set()

        def write(name: str, columns: Arrays | None) -> None:
            self._in_use.add(name)
            if columns is not None and name not in written:
                checkpoint.write(self._path / f"{name}.pth", {_COLUMNS: columns})
                written.add(name)

        return _with_columns(tree, write)

    def prune(self) -> None:
        """Delete the blocks that the last `store` did not name, once its checkpoint is written."""
        for name in self.stored() - self._in_use:
            files.remove(self._path / f"{name}.pth")

    def filled(self, tree: Any) -> Any:
        """`tree` with the columns of its blocks, as far as their files are whole."""

        def read(name: str, _: None) -> Arrays | None:
            path = self._path / f"{name}.pth"
            try:
                return checkpoint.with_arrays(checkpoint.read_any(path)[_COLUMNS])
            except (FileNotFoundError, DamagedFileError):
                self.is_damaged = True
                files.remove(path)  # Or a block with the same contents would count as stored.
                return None

        return _with_columns(tree, read)
