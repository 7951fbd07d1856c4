import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from forge import InputError
from forge.blade.world import World, WorldConfig, read_map
from forge.blade.world.maps import parse_map, read_maps


@given(
    tiles=arrays(np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 5)),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \t\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    blank_lines=st.tuples(st.integers(0, 2), st.integers(0, 3)),
    case=st.sampled_from([str.upper, str.lower]),
)
def test_a_map_reads_the_same_however_it_was_saved(
    tmp_path, tiles, newline, encoding, blank_lines, case
):
    rows = [case("".join("L~.,F#"[code] for code in row)) for row in tiles]
    path = tmp_path / "carte d'été 1.txt"
    path.write_bytes(
        newline.join([""] * blank_lines[0] + rows + [""] * blank_lines[1]).encode(encoding)
    )
    assert np.array_equal(read_map(path), tiles)


@given(st.text("L~.,F#x \n", max_size=30))
def test_any_text_gives_a_whole_map_or_a_named_error(text):
    try:
        tiles = parse_map(text, "any.txt")
    except InputError as error:
        assert "any.txt" in str(error)
    else:
        assert tiles.size == len("".join(text.split()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("...\n..\n...", "line 2, column 3: this row has 2 tiles"),
        ("....\n...\n...", "line 1, column 4"),
        ("...\n\n...", "line 2, column 1"),
        ("\n...\n.x.", "line 3, column 2: unknown character 'x'"),
        (" \n", "empty"),
    ],
)
def test_a_bad_map_names_the_place(text, message):
    with pytest.raises(InputError, match=f"bad.txt.*{message}"):
        parse_map(text, "bad.txt")


@pytest.mark.parametrize(
    ("texts", "message"), [(["...", "...."], "one size"), (["L#~"], "nowhere to be born")]
)
def test_maps_that_cannot_be_played_are_refused(tmp_path, texts, message):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_maps(WorldConfig(border=0, maps=sorted(tmp_path.iterdir())))


def test_worlds_take_the_files_in_turn(tmp_path):
    (tmp_path / "a").write_text("..F")
    (tmp_path / "b").write_text("..#")
    world = World(WorldConfig(border=0, maps=sorted(tmp_path.iterdir())), range(1, 4))
    world.reset()
    assert world.tiles[:, 0, 2].tolist() == [5, 4, 5]
