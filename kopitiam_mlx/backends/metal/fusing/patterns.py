"""Finding the regions of a graph. No pattern knows a family, and a graph is right with any subset of its regions."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ....graph.nodes import VIEWS, Node
from .regions import Contracted, Pattern, Region, is_float, is_one_row, size_of
from .writing import can_write

MOST_PRODUCTS = 4  # in a region, because Metal binds at most 31 buffers to a kernel


def find_regions(inputs: Sequence[Node], outputs: Sequence[Node]) -> list[Region]:
    """The regions of a graph with stage nodes. Each pattern takes from what the earlier ones have left."""
    regions: list[Region] = []
    for pattern in (_recurrences, _products, _rows):
        regions += pattern(_GraphSurvey(inputs, outputs, regions))
    return [region for region in regions if _dispatches(region) > 1]


def _dispatches(region: Region) -> int:
    """About how many the region's plain operations take. MLX copies a slice in order to reshape it."""
    computed = sum(node.operation not in ("constant", *VIEWS) for node in region.nodes)
    copies = sum(node.operation == "reshape" and node.inputs[0].operation == "slice" for node in region.nodes)
    return computed + copies


class _GraphSurvey:
    """What is known of the nodes that are in no region yet."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], regions: Sequence[Region]) -> None:
        self.graph = Contracted(inputs, outputs, regions)
        self.free = set(self.graph.nodes).difference(self.graph.region_of)
        self.constants: set[Node] = set()
        self.readers: dict[Node, set[Node | None]] = defaultdict(set)  # None stands for whatever follows the graph.
        for output in outputs:
            self.readers[output].add(None)
        for node in self.graph.nodes:
            for source in self.graph.inputs_of(node):
                self.readers[source].add(node)
            if node.operation == "constant" or (node.operation in VIEWS and node.inputs[0] in self.constants):
                self.constants.add(node)

    def with_operation(self, operation: str) -> list[Node]:
        return [node for node in self.graph.nodes if node.operation == operation and node in self.free]

    def is_free_view(self, node: Node) -> bool:
        return node.operation in VIEWS and node in self.free

    def run_from(self, start: Node, joins: Callable[[Node, Node], bool]) -> list[Node]:
        """The node and all that follow it, for as long as each has one reader, and `joins` accepts the two."""
        run = [start]
        while len(self.readers[run[-1]]) == 1:
            (reader,) = self.readers[run[-1]]
            if reader is None or reader not in self.free or not joins(run[-1], reader):
                break
            run.append(reader)
        return run

    def inputs_of(self, members: Collection[Node], stored: Collection[Node] = ()) -> tuple[Node, ...]:
        """What these nodes read from outside. A kernel looks through a view unless that is `stored`, to save a copy."""

        def looks_through(node: Node) -> bool:
            return self.is_free_view(node) and node not in members and node not in stored

        found: dict[Node, None] = {}
        for source in itertools.chain.from_iterable(member.inputs for member in members):
            while looks_through(source):
                source = source.inputs[0]
            if source not in members and source not in self.constants:
                found[source] = None
        return tuple(sorted(found, key=is_float, reverse=True))


def _is_elementwise(node: Node) -> bool:
    return node.operation == "map" and not node.setting.reduction and can_write(node)


def _keeps_order(node: Node) -> bool:
    """Whether it is a view that has the same numbers as its input, in the same order."""
    if node.operation != "transpose":
        return node.operation == "reshape"
    moved = [axis for axis in node.setting if node.inputs[0].shape[axis] > 1]
    return moved == sorted(moved)


# Recurrences.


def _recurrences(survey: _GraphSurvey) -> Iterator[Region]:
    for recurrence in survey.with_operation("recurrence"):
        per_head = survey.run_from(recurrence, lambda _, node: _is_elementwise(node) or node.operation == "rms_norm")
        reordered = survey.run_from(per_head[-1], lambda _, node: node.operation in ("reshape", "transpose"))
        members = _with_private_inputs(survey, [*per_head, *reordered])
        yield Region(Pattern.RECURRENCE, survey.inputs_of(members, stored=survey.free), (reordered[-1],))


def _with_private_inputs(survey: _GraphSurvey, start: Iterable[Node]) -> dict[Node, None]:
    """These nodes, and those before them that nothing else reads. What a convolution reads stays outside."""
    members = dict.fromkeys(start)
    pending = list(members)
    while pending:
        for source in pending.pop().inputs:
            is_private = all(reader in members for reader in survey.readers[source])
            if source in members or source not in survey.free or not is_private:
                continue
            if source.operation == "convolution":
                members[source] = None
            elif can_write(source):
                members[source] = None
                pending.append(source)
    return members


# Products.


def _products(survey: _GraphSurvey) -> Iterator[Region]:
    runs: list[list[Node]] = []
    for stage in survey.with_operation("stage"):
        runs.append(survey.run_from(stage, _finishes_product))
        survey.free.difference_update(runs[-1][1:])  # A sum of two products goes to the first.

    # Products that read nothing but the same x can't depend on each other, so they can share a dispatch.
    sharing_x: dict[Node, list[Node]] = defaultdict(list)
    for run in runs:
        x = run[0].inputs[0]
        members = dict.fromkeys([x, *run] if _is_foldable_norm(survey, x) else run)
        rows_of_x = next(iter(members)).inputs[0]
        inputs = survey.inputs_of(members, stored=[rows_of_x, *run[0].inputs[1:]])
        if len(inputs) == 1:
            sharing_x[rows_of_x].append(run[-1])
        else:
            yield Region(Pattern.PRODUCTS, inputs, (run[-1],))
    for x, outputs in sharing_x.items():
        for start in range(0, len(outputs), MOST_PRODUCTS):
            yield Region(Pattern.PRODUCTS, (x,), tuple(outputs[start : start + MOST_PRODUCTS]))


def _finishes_product(latest: Node, reader: Node) -> bool:
    """Whether the thread that holds an element of a product, or of all the chosen experts' products, can go on."""
    if _is_elementwise(reader) or _keeps_order(reader):
        return True
    is_routed = latest.operation == "stage" and size_of(latest.inputs[0]) > latest.setting.columns
    sums_choices = reader.operation == "map" and reader.setting.axis == len(reader.shape) - 2
    return is_routed and sums_choices and can_write(reader)


def _is_foldable_norm(survey: _GraphSurvey, node: Node) -> bool:
    """Whether it is a norm that only products read, so that each can apply it as it reads x."""
    if node.operation != "rms_norm" or node not in survey.free or len(node.inputs) != 2 or not is_one_row(node):
        return False
    x, weights = node.inputs
    is_only_multiplied = all(reader and reader.operation == "stage" for reader in survey.readers[node])
    return is_only_multiplied and weights in survey.constants and x.dtype == weights.dtype


# Rows.


def _rows(survey: _GraphSurvey) -> Iterator[Region]:
    levels = _levels(survey)
    by_level: dict[int, list[Node]] = defaultdict(list)
    for node, level in levels.items():
        by_level[level].append(node)

    outputs_by_level: dict[int, list[Node]] = defaultdict(list)
    for node, level in levels.items():
        if any(reader not in levels or levels[reader] != level for reader in _readers_past_views(survey, node)):
            views = survey.run_from(node, lambda _, view: view.operation in ("reshape", "transpose", "slice"))
            outputs_by_level[level].append(views[-1])

    stored = {output for outputs in outputs_by_level.values() for output in outputs}
    for level, outputs in outputs_by_level.items():
        inputs = survey.inputs_of(dict.fromkeys([*by_level[level], *outputs]), stored)
        if inputs and is_float(inputs[0]):
            yield Region(Pattern.ROWS, inputs, tuple(outputs))


def _levels(survey: _GraphSurvey) -> dict[Node, int]:
    """A level for each node that a kernel for rows can compute, other than a view.

    It counts the other operations on the longest path to the node, so no path leaves a level and comes back to it.
    """
    depths: dict[Node, int] = defaultdict(int)
    levels = {}
    for node in survey.graph.nodes:
        is_writable = node in survey.free and can_write(node)
        deepest = max((depths[source] for source in survey.graph.inputs_of(node)), default=0)
        depths[node] = deepest if is_writable else deepest + 1
        if is_writable and node.operation not in ("constant", *VIEWS):
            levels[node] = deepest
    for node in reversed(levels):  # A node that only one later level needs moves there, and is then never stored.
        needed_at = {levels.get(reader) if reader else None for reader in _readers_past_views(survey, node)}
        if len(needed_at) == 1 and (later_level := needed_at.pop()) is not None:
            levels[node] = later_level
    return levels


def _readers_past_views(survey: _GraphSurvey, node: Node) -> Iterator[Node | None]:
    for reader in survey.readers[node]:
        if reader and survey.is_free_view(reader):
            yield from _readers_past_views(survey, reader)
        else:
            yield reader
