"""SigLIP, the tower of Idefics3 and Gemma 3. It takes squares of one size."""

from ...backends.base import Operation
from ..interface import Grid
from ..reader import TowerReader
from ..transformer import Tower, read_transformer


def siglip(reader: TowerReader, merge: int, project: Operation) -> Tower:
    """The tower, with a projection of each square of patches after the final norm."""
    side = tile_grid(reader, merge).width * merge
    table = reader.table("v.position_embd.weight", (side * side, reader.width), slice(0, side * side))
    kernel = reader.patch_kernel()
    final_norm = reader.layer_norm("v.post_ln", reader.width)
    return Tower(
        patch=reader.patch,
        merge=merge,
        positions=lambda places: table()[places.rows * side + places.columns],
        embed=lambda pixels, position: kernel(pixels) + position,
        transformer=read_transformer(reader, reader.layer_norm),
        project=lambda square: project(final_norm(square)),
    )


def tile_grid(reader: TowerReader, merge: int) -> Grid:
    """The tokens of one tile."""
    size = reader.size("image_size")
    side, rest = divmod(size, reader.patch * merge)
    if rest:
        raise reader.file.unsupported(f"tiles of {size} pixels aren't whole squares of {merge} by {merge} patches")
    return Grid(side, side)
