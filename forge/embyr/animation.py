"""A recording as a GIF."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from forge.blade import palette
from forge.blade.observed import STYLE_NAMES, Recording
from forge.embyr import drawing

_COLOURS = (*palette.MATERIALS, *palette.MEMBERS, *palette.ATTACKS, "#ffffff", "#111111")
_SIDE, _NARROWEST, _FOOTER = 600, 360, 24  # Pixels.
_MILLISECONDS = 120
_ATTACK_WIDTHS = (4, 2, 2)
_MAGE = STYLE_NAMES.index("mage")
_DASHES = 5
_WHITE, _BLACK = len(_COLOURS) - 2, len(_COLOURS) - 1


def animation(recording: Recording) -> bytes:
    """A frame for each tick, in the pages' colours."""
    frames, buffer = _frames(recording), io.BytesIO()
    options: dict[str, Any] = {"duration": _MILLISECONDS, "loop": 0, "optimize": True}
    next(frames).save(buffer, "GIF", save_all=True, append_images=frames, **options)
    return buffer.getvalue()


def _frames(recording: Recording) -> Iterator[Image.Image]:
    top, left, bottom, right = drawing.framing(recording.terrain)
    scale = max(_SIDE // max(bottom - top, right - left), 1)
    size = max((right - left) * scale, _NARROWEST), (bottom - top) * scale + _FOOTER
    lives, states, changes = recording.lives, recording.states, recording.changes
    places = (np.stack([states["column"] - left, states["row"] - top], 1) + 0.5) * scale - 0.5
    origins = lives["frames"].cumsum() - lives["frames"] - lives["first"]  # Rows, less frames.
    tiles, attacks = recording.terrain.copy(), recording.attacks
    for frame in range(recording.ticks):
        now = slice(*changes["frame"].searchsorted([frame, frame + 1]))
        tiles[changes["row"][now], changes["column"][now]] = changes["material"][now]
        image = Image.new("P", size, _WHITE)
        image.putpalette(palette.as_bytes(_COLOURS).tobytes())
        ground = tiles[top:bottom, left:right].repeat(scale, 0).repeat(scale, 1)
        image.paste(Image.frombytes("P", ground.shape[::-1], ground.tobytes()))
        pen = ImageDraw.Draw(image)
        for row in range(*attacks["frame"].searchsorted([frame, frame + 1])):
            ends = places[origins[[attacks["attacker"][row], attacks["target"][row]]] + frame]
            _draw_attack(pen, ends, style := attacks["style"][row])
            halo = np.round([*(ends[1] - 0.55 * scale - 2), *(ends[1] + 0.55 * scale + 2)])
            pen.ellipse(halo.tolist(), _COLOURS.index(palette.ATTACKS[style]))
        alive = np.flatnonzero(
            (lives["first"] <= frame) & (frame < lives["first"] + lives["frames"])
        )
        for life in alive:
            _draw_agent(pen, places[origins[life] + frame], lives["member"][life], scale)
        words = f"tick {recording.first_tick + frame}    {len(alive)} alive"
        _draw_footer(pen, size, words, combat=len(attacks["frame"]) > 0)
        yield image


def _draw_agent(pen: ImageDraw.ImageDraw, place: np.ndarray, member: int, scale: int) -> None:
    colour, corners = _COLOURS.index(palette.member_colour(member)), palette.member_corners(member)
    radius = max(0.55 * scale, 2.5)
    if corners == palette.CORNERS[0]:
        pen.ellipse(np.round([*(place - radius), *(place + radius)]).tolist(), colour, _BLACK)
    else:
        angles = 2 * np.pi * np.arange(corners) / corners
        points = place + 1.25 * radius * np.stack([np.sin(angles), -np.cos(angles)], 1)
        pen.polygon(points.round().ravel().tolist(), colour, _BLACK)


def _draw_attack(pen: ImageDraw.ImageDraw, ends: np.ndarray, style: int) -> None:
    points = np.linspace(ends[0], ends[1], 2 * _DASHES if style == _MAGE else 2)
    for dash in points.reshape(-1, 4):
        pen.line(dash.tolist(), _COLOURS.index(palette.ATTACKS[style]), _ATTACK_WIDTHS[style])


def _draw_footer(pen: ImageDraw.ImageDraw, size: tuple[int, int], words: str, combat: bool) -> None:
    (width, height), font = size, ImageFont.load_default()
    middle = height - _FOOTER // 2
    pen.rectangle((0, height - _FOOTER, width, height), _WHITE)
    pen.text((8, middle - 6), words, _BLACK, font)
    for style, name in enumerate(STYLE_NAMES if combat else ()):
        start = width - 76 * (len(STYLE_NAMES) - style)
        _draw_attack(pen, np.array([(start, middle), (start + 27, middle)]), style)
        pen.text((start + 33, middle - 6), name, _BLACK, font)
