"""Writing the Metal statements that compute one element of a node, from its region's inputs.

Nothing in between is stored, and a view only changes an index. The exception is what a whole row shares, such as a
norm's factor. The *team* of threads that has the row computes that first, in a loop of its own.

The statements use three names that the kernel must declare: `token`, `member`, which is the thread's index in its team,
and the team's size `TEAM`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from ....graph.interpreter import FUNCTIONS
from ....graph.nodes import VIEWS, Expression, Map, Node, Rope
from ..variants import METAL_TYPES, source
from .places import Place, after_view, before_view, broadcast_source, flattened
from .regions import Region, is_one_row, size_of

MOST_UNROLLED = 16  # One thread sums an axis of up to this size, such as that of a token's experts.
MOST_SORTED = 1024  # The sort's work grows with the square of this.
_LOWEST = "as_type<float>(0xFF800000u)"  # minus infinity


class UnfusableError(Exception):
    """No kernel can be written for a region, so its operations stay plain."""


def can_write(node: Node) -> bool:
    """Whether the node has neither matrices nor state, and `Writer` knows its operation."""
    match node.operation:
        case "map":
            setting: Map = node.setting
            is_along_rows = setting.axis == len(node.shape) - 1
            is_reducible = is_along_rows or node.inputs[0].shape[setting.axis] <= MOST_UNROLLED
            return (not setting.reduction or is_reducible) and _has_functions_of(setting.expression)
        case "rope":
            rope: Rope = node.setting
            return rope.long_periods is None and not rope.temperature and not rope.axis
        case "argsort":
            return is_one_row(node) and node.shape[-1] <= MOST_SORTED
    return node.operation in ("constant", "rms_norm", "softmax", "take", "concatenate", *VIEWS)


@functools.cache
def _has_functions_of(expression: Expression) -> bool:
    """Whether `elements.metal` has every function of the expression. Metal has no `erf`, for one."""
    expression = without_casts(expression)
    if isinstance(expression, int):
        return True
    name, *arguments = expression
    return f" km_{name.lower()}(" in source("fusing/elements") and all(map(_has_functions_of, arguments))


def needs_team(node: Node) -> bool:
    """Whether an element of the node depends on a whole row of its input."""
    if node.operation == "map" and node.setting.reduction:
        return node.inputs[0].shape[node.setting.axis] > MOST_UNROLLED
    return node.operation in ("rms_norm", "softmax", "argsort")


def metal_type(node: Node) -> str:
    """The name in Metal of the node's dtype."""
    return METAL_TYPES[getattr(mx, node.dtype)]


def constant_array(node: Node) -> mx.array:
    """A constant node's numbers in its own dtype, as the plain operations have them."""
    return mx.array(np.asarray(node.setting, np.float32).ravel(), getattr(mx, node.dtype))


class Writer:
    """Collects a kernel's statements and buffers. The method `_x` writes an element of the operation "x"."""

    def __init__(self, region: Region) -> None:
        self.lines: list[str] = []
        self.arrays: dict[str, mx.array] = {}  # the constants and weights that the kernel takes, by name
        self.shared_arrays: dict[str, str] = {}  # the declarations of its threadgroup memory, by name
        self.held: dict[Node, Callable[[Place], str]] = {}  # how to read the nodes that the kernel's own code computes
        self.inputs = {node: f"input{index}" for index, node in enumerate(region.inputs)}
        self._team_lines = self.lines
        self._known: dict[tuple[Node, Place], str] = {}  # the elements that have a variable in the innermost block
        self._known_rows: dict[tuple[Node, Place, str], str] = {}  # the same for what the team has computed
        self._array_names: dict[object, str] = {}
        self._numbers = itertools.count()

    def array(self, owner: object, array: mx.array) -> str:
        """Name the buffer that holds the owner's array."""
        if owner not in self._array_names:
            self._array_names[owner] = f"array{len(self.arrays)}"
            self.arrays[self._array_names[owner]] = array
        return self._array_names[owner]

    def shared_array(self, name: str, size: int | str, element_type: str = "float") -> str:
        """Declare an array in threadgroup memory."""
        self.shared_arrays[name] = f"threadgroup {element_type} {name}[{size}];"
        return name

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """A block that all of a team enters together, for one row of one token."""
        self.lines.append(f"{opening} {{")
        self._known = {}
        self._known_rows = {}
        yield
        self.lines.append("}")

    @contextlib.contextmanager
    def columns(self, count: int) -> Iterator[str]:
        """A loop in which the team shares out a row. Any loop that its body needs is placed before it."""
        column = f"column{next(self._numbers)}"
        outer_lines = self.lines
        outer_known = self._known
        self.lines = [f"for (uint {column} = member; {column} < {count}; {column} += TEAM) {{"]
        self._known = {}
        yield column
        self._team_lines.extend([*self.lines, "}"])
        self.lines = outer_lines
        self._known = outer_known

    def element(self, node: Node, place: Place) -> str:
        """Write what one element needs, and return the name of the float that holds it."""
        if node.operation in VIEWS and node not in self.inputs:
            return self.element(node.inputs[0], before_view(node, place))
        if (node, place) not in self._known:
            if node in self.inputs:
                value = f"float({self.inputs[node]}[{offset(node, place)}])"
            elif node in self.held:
                value = self.held[node](place)
            else:
                value = getattr(self, f"_{node.operation}")(node, place, *node.inputs)
            self._known[node, place] = self._variable("float", value)
        return self._known[node, place]

    def store(self, name: str, views: list[Node], place: Place) -> None:
        """Store an element of `views[0]` in a buffer that holds the last of the reshapes and transposes after it."""
        value = self.element(views[0], place)
        for view in views[1:]:
            place = after_view(view, place)
        self.lines.append(f"{name}[{offset(views[-1], place)}] = static_cast<{metal_type(views[-1])}>({value});")

    def _variable(self, variable_type: str, value: str) -> str:
        name = f"value{next(self._numbers)}"
        self.lines.append(f"const {variable_type} {name} = {value};")
        return name

    def _reduced(self, node: Node, place: Place, reduction: str, term: Callable[[Place], str]) -> str:
        """Have the team take the "sum" or the "max" of some terms, along the row of the node's input at this place."""
        row = place[:-1]
        if any("column" in index or "value" in index for index in row):
            raise UnfusableError("the team's threads need different rows")
        if (node, row, reduction) not in self._known_rows:
            name = f"total{next(self._numbers)}"
            is_max = reduction == "max"
            self._team_lines.append(f"float {name} = {_LOWEST if is_max else '0.0f'};")
            with self.columns(node.inputs[0].shape[-1]) as column:
                combined = _combined(reduction, name, term((*row, column)))
                self.lines.append(f"{name} = {combined};")
            scratch = self.shared_array("scratch", "TEAM / 32")
            self._team_lines.append(f"{name} = km_reduced<TEAM, {int(is_max)}>({name}, {scratch}, member);")
            self._known_rows[node, row, reduction] = name
        return self._known_rows[node, row, reduction]

    # The operations.

    def _constant(self, node: Node, place: Place) -> str:
        return f"float({self.array(node, constant_array(node))}[{flattened(place, node.shape)}])"

    def _map(self, node: Node, place: Place, *inputs: Node) -> str:
        expression, reduction, axis = node.setting

        def term(at: Place) -> str:
            return _formula(without_casts(expression), [self.element(operand, at) for operand in inputs])

        if not reduction:
            return term(place)
        if needs_team(node):
            return self._reduced(node, place, reduction, term)
        total, *terms = (
            term((*place[:axis], str(index), *place[axis + 1 :])) for index in range(inputs[0].shape[axis])
        )
        for each in terms:
            total = _combined(reduction, total, each)
        return total

    def _rms_norm(self, node: Node, place: Place, x: Node, weights: Node | None = None) -> str:
        squares = self._reduced(node, place, "sum", lambda at: f"km_square({self.element(x, at)})")
        normed = f"{self.element(x, place)} * km_rsqrt({squares} / {x.shape[-1]}.0f + {float(node.setting)!r}f)"
        if weights is None:
            return normed
        return f"{normed} * {self.element(weights, broadcast_source(place, weights.shape))}"

    def _softmax(self, node: Node, place: Place, x: Node) -> str:
        peak = self._reduced(node, place, "max", lambda at: self.element(x, at))

        def weight(at: Place) -> str:
            return f"km_exp({self.element(x, at)} - {peak})"

        return f"{weight(place)} / {self._reduced(node, place, 'sum', weight)}"

    def _argsort(self, node: Node, place: Place, x: Node) -> str:
        count = node.shape[-1]
        if (node, (), "order") not in self._known_rows:
            number = next(self._numbers)
            keys = self.shared_array(f"keys{number}", count, "uint")
            order = self.shared_array(f"order{number}", count, "uint")
            with self.columns(count) as column:
                value = self.element(x, (*["0"] * (len(place) - 1), column))
                self.lines.append(f"{keys}[{column}] = km_sort_key({value});")
            self._team_lines.append(f"km_sort<TEAM, {count}>({keys}, {order}, member);")
            self._known_rows[node, (), "order"] = order
        return f"float({self._known_rows[node, (), 'order']}[{place[-1]}])"

    def _take(self, node: Node, place: Place, x: Node, indices: Node) -> str:
        index = self.element(indices, broadcast_source(place, indices.shape))
        clamped = self._variable("uint", f"metal::min(uint({index}), {x.shape[-1] - 1}u)")
        return self.element(x, broadcast_source((*place[:-1], clamped), x.shape))

    def _concatenate(self, node: Node, place: Place, *parts: Node) -> str:
        """Every part is read, at the nearest place that it has, and then one is selected."""
        axis = node.setting
        start = 0
        selected = ""
        for part in parts:
            stop = start + part.shape[axis]
            index = f"(metal::clamp(uint({place[axis]}), {start}u, {stop - 1}u) - {start})"
            value = self.element(part, (*place[:axis], index, *place[axis + 1 :]))
            selected = f"{place[axis]} >= {start} ? {value} : {selected}" if start else value
            start = stop
        return selected

    def _rope(self, node: Node, place: Place, x: Node, position: Node) -> str:
        rope: Rope = node.setting
        pairs = len(rope.periods)
        column = f"({place[-1]} % {2 * pairs})"  # Any later columns don't turn, but they mustn't read past the end.
        if rope.adjacent_pairs:
            pair = f"{column} / 2"
            is_first = f"{column} % 2 == 0"
            partner_column = f"({column} ^ 1)"
        else:
            pair = f"{column} % {pairs}"
            is_first = f"{column} < {pairs}"
            partner_column = f"(({column} + {pairs}) % {2 * pairs})"
        periods = self.array(rope, mx.array(rope.periods, mx.float32))
        angle = f"{self.element(position, ())} / {periods}[{pair}]"
        own = self.element(x, place)
        partner = self.element(x, (*place[:-1], partner_column))
        turned = f"km_rotated({own}, {partner}, {is_first}, {angle}) * {float(rope.magnitude)!r}f"
        return f"{place[-1]} < {2 * pairs} ? {turned} : {own}"

    def _convolution(self, node: Node, place: Place, x: Node) -> str:
        _, taps = node.setting
        weights = self.array(node, mx.array(taps.ravel(), getattr(mx, node.dtype)))
        channel = place[-1]
        return " + ".join(
            f"float({weights}[{tap * node.shape[-1]} + {channel}]) * {self.window(node, f'token + {tap}', channel)}"
            for tap in range(len(taps))
        )

    def window(self, convolution: Node, row: str, channel: str) -> str:
        """An element of what a convolution sees, which is the buffer `history` followed by the step's tokens."""
        earlier_rows, channels = convolution.setting[0].shape
        x = self.inputs[convolution.inputs[0]]
        return f"km_window<{earlier_rows}, {channels}>(history, {x}, {row}, {channel})"


def offset(node: Node, place: Place) -> str:
    """Where the current token's element is, in an array of the node for all the tokens."""
    return f"token * {size_of(node)} + {flattened(place, node.shape)}"


def _combined(reduction: str, total: str, term: str) -> str:
    return f"km_maximum({total}, {term})" if reduction == "max" else f"{total} + {term}"


def without_casts(expression: Expression) -> Expression:
    """A fused kernel rounds only what it stores."""
    if isinstance(expression, int):
        return expression
    name, *arguments = expression
    return (name, *map(without_casts, arguments)) if name in FUNCTIONS else without_casts(arguments[0])


def _formula(expression: Expression, inputs: list[str]) -> str:
    if isinstance(expression, int):
        return inputs[expression]
    name, *arguments = expression
    values = ", ".join(_formula(argument, inputs) for argument in arguments)
    return f"km_{name.lower()}({values})"
