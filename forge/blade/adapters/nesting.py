"""Walking through Tuple and Dict spaces, and through values that are nested as they are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gymnasium.spaces import Dict, Tuple

Keys = tuple[Any, ...]
"""The keys and indices that lead to one array of a nested space."""


def is_nested(space: Any) -> bool:
    return isinstance(space, Dict | Tuple)


def children(space: Any) -> list[tuple[Any, Any]]:
    """The key or index of each direct part of a Dict or Tuple, and that part."""
    return list(space.items() if isinstance(space, Dict) else enumerate(space))


def walk(space: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each leaf of a space, after the keys that lead to it."""
    if is_nested(space):
        for key, part in children(space):
            yield from walk(part, (*path, key))
    else:
        yield path, space


def leaf_name(path: Sequence[Any]) -> str:
    return ".".join(map(str, path)) or "observation"


def part_at(value: Any, path: Keys) -> Any:
    for key in path:
        value = value[key]
    return value


def nested(space: Any, value_at: Callable[[Keys], Any], path: Keys = ()) -> Any:
    """Dicts and tuples in the form of `space`, with `value_at(path)` for each of its leaves."""
    if not is_nested(space):
        return value_at(path)
    parts = {key: nested(part, value_at, (*path, key)) for key, part in children(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


def with_leaves(space: Any, change: Callable[[Keys, Any], Any], path: Keys = ()) -> Any:
    """`space` with `change(path, leaf)` for each leaf. It is the same object if none changes."""
    if not is_nested(space):
        return change(path, space)
    parts = [(key, with_leaves(part, change, (*path, key))) for key, part in children(space)]
    if all(part is space[key] for key, part in parts):
        return space
    return Dict(parts) if isinstance(space, Dict) else Tuple(part for _, part in parts)


def row_of(batch: Any, row: int) -> Any:
    """One row of each array in a vector environment's nested batch."""
    if isinstance(batch, Mapping):
        return {key: row_of(part, row) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row_of(part, row) for part in batch)
    return None if batch is None else batch[row]
