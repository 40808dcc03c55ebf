"""Places in an array, as Metal expressions, and how views move them."""

import math

from ....graph.nodes import Node, Shape

Place = tuple[str, ...]  # an expression for the index along each axis


def flattened(place: Place, shape: Shape) -> str:
    """The place's offset in a contiguous array of this shape."""
    terms = []
    for axis, index in enumerate(place):
        stride = math.prod(shape[axis + 1 :])
        if shape[axis] > 1:
            terms.append(index if stride == 1 else f"{index} * {stride}")
    return f"({' + '.join(terms) or 0})"


def unflattened(offset: str, shape: Shape) -> Place:
    """The place at this offset in a contiguous array."""
    place = []
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        index = offset if stride == 1 else f"{offset} / {stride}"
        if math.prod(shape[:axis]) > 1:
            index += f" % {size}"
        place.append("0" if size == 1 else f"({index})")
    return tuple(place)


def reshaped(place: Place, old: Shape, new: Shape) -> Place:
    """The same element's place in another shape. If the last axis stays, its index stays out of the others'."""
    if old and new and old[-1] == new[-1]:
        return (*unflattened(flattened(place[:-1], old[:-1]), new[:-1]), place[-1])
    return unflattened(flattened(place, old), new)


def before_view(view: Node, place: Place) -> Place:
    """Where a view's element is in its input."""
    shape = view.inputs[0].shape
    match view.operation:
        case "reshape":
            return reshaped(place, view.shape, shape)
        case "transpose":
            return tuple(place[view.setting.index(axis)] for axis in range(len(shape)))
        case "slice":
            spans = (span.indices(size) for span, size in zip(view.setting, shape, strict=False))
            sliced = [f"({start} + {index} * {step})" for (start, _, step), index in zip(spans, place, strict=False)]
            return (*sliced, *place[len(sliced) :])
    return broadcast_source(place, shape)


def broadcast_source(place: Place, shape: Shape) -> Place:
    """The place in an array of this shape that broadcasting would read."""
    last_axes = place[len(place) - len(shape) :]
    return tuple("0" if size == 1 else index for index, size in zip(last_axes, shape, strict=True))


def after_view(view: Node, place: Place) -> Place:
    """Where an element of its input is in a reshape or a transpose."""
    if view.operation == "transpose":
        return tuple(place[axis] for axis in view.setting)
    return reshaped(place, view.inputs[0].shape, view.shape)
