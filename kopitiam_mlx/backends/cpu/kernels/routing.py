"""Routed experts. Each token's choices are sorted into a group for each expert, which then runs as a block does.

A *slot* is one choice's row in the grouped input and output. Each group is padded to whole tiles of its own size.
"""

from ....formats.activations import Activation
from ....jit.compiler import Float, Rest, call
from ....jit.vectors import F32, Address, Code, Value, Variable
from ..panels import STEP
from . import inputs, products
from .maps import index_at, row

EXPERT, FIRST_SLOT, TILE, TILES, GROUP_WORDS = range(5)
TOKEN, GROUP, SLOT_WORDS = range(3)
GROUP_COUNT, SLOT_COUNT = range(2)


def _put(table: Address, index: Value | int, value: Value) -> None:
    (table + 8 * index).store(value)


def sort(
    code: Code,
    spec: None,
    task: Value,
    thread: Value,
    *,
    chosen: Address,
    token_step: Value,
    tokens: Value,
    choices: Value,
    experts: Value,
    tile_for: Address,
    cursors: Address,
    totals: Address,
    groups: Address,
    slots: Address,
    slot_of: Address,
) -> None:
    """One task. `tile_for` has the best tile for each number of tokens, and `slot_of` gets each choice's slot."""

    def expert_of(choice: Value) -> Value:
        return index_at(chosen + (choice // choices * token_step + choice % choices * 4), experts)

    with code.range(experts) as expert:
        _put(cursors, expert, code.integer(0))
    with code.range(tokens * choices) as choice:
        _put(cursors, expert_of(choice), cursors.word(expert_of(choice)) + 1)
    group, end = Variable(code, code.integer(0)), Variable(code, code.integer(0))
    with code.range(experts) as expert, code.when(cursors.word(expert) > 0):
        tile, first = tile_for.word(cursors.word(expert)), end.value
        tiles = (cursors.word(expert) + tile - 1) // tile
        for word, value in ((EXPERT, expert), (FIRST_SLOT, first), (TILE, tile), (TILES, tiles)):
            _put(groups, group.value * GROUP_WORDS + word, value)
        with code.range(first + tiles * tile, first) as slot:
            _put(slots, slot * SLOT_WORDS + TOKEN, code.integer(0))  # Padding repeats a real token.
            _put(slots, slot * SLOT_WORDS + GROUP, group.value)
        _put(cursors, expert, first)
        group.value, end.value = group.value + 1, first + tiles * tile
    with code.range(tokens * choices) as choice:
        slot = cursors.word(expert_of(choice))
        _put(cursors, expert_of(choice), slot + 1)
        _put(slots, slot * SLOT_WORDS + TOKEN, choice // choices)
        _put(slot_of, choice, slot)
    _put(totals, GROUP_COUNT, group.value)
    _put(totals, SLOT_COUNT, end.value)


def encode(
    code: Code,
    encoding: inputs.Encoding,
    slot: Value,
    thread: Value,
    *,
    totals: Address,
    groups: Address,
    slots: Address,
    x: Address,
    token_step: Value,
    steps: Value,
    out: Address,
) -> None:
    """One task for each slot that there might be."""
    with code.when(slot < totals.word(SLOT_COUNT)):
        group = groups + slots.word(slot * SLOT_WORDS + GROUP) * 8 * GROUP_WORDS
        source, first = x + slots.word(slot * SLOT_WORDS + TOKEN) * token_step, group.word(FIRST_SLOT)
        target = out + first * steps * encoding.step_bytes
        inputs.encode_row(encoding, source, target, slot - first, steps, group.word(TILE))


def product(
    code: Code,
    spec: None,
    task: Value,
    thread: Value,
    *,
    totals: Address,
    groups: Address,
    group_tasks: Value,
    entries: Address,
    weights: Address,
    expert_bytes: Value,
    records: Value,
    scale: Float,
    bias: Address,
    x: Address,
    x_slot_bytes: Value,
    out: Address,
    out_slot_bytes: Value,
    task_stride: Value,
    thread_stride: Value,
    token_stride: Value,
    spare: Address,
    spare_stride: Value,
    streaming: Address,
) -> None:
    """`products.product` for each group that there might be. `entries` has that kernel's address for each tile size."""
    with code.when(task // group_tasks < totals.word(GROUP_COUNT)):
        group = groups + task // group_tasks * 8 * GROUP_WORDS
        expert, first = group.word(EXPERT), group.word(FIRST_SLOT)
        own = {
            "weights": weights + expert * expert_bytes,
            "bias": bias + expert * group_tasks * 4 * STEP,
            "x": x + first * x_slot_bytes,
            "out": out + first * out_slot_bytes,
            "tiles": group.word(TILES),
            "spare": spare,
            "spare_stride": spare_stride,
            "streaming": streaming,
            "task_rows": code.integer(STEP),
        }
        strides = {"task_stride": task_stride, "thread_stride": thread_stride, "token_stride": token_stride}
        entry = entries.word(group.word(TILE))
        call(entry, products.product, task % group_tasks, thread, records=records, scale=scale, **own, **strides)


def encode_gated(
    code: Code,
    spec: tuple[inputs.Encoding, Activation | None],
    task: Value,
    thread: Value,
    *,
    totals: Address,
    groups: Address,
    gate: Address,
    up: Address,
    thread_stride: Value,
    out: Address,
    steps: Value,
) -> None:
    with code.when(task // steps < totals.word(GROUP_COUNT)):
        group = groups + task // steps * 8 * GROUP_WORDS
        sizes = {"steps": steps, "tokens": group.word(TILES) * group.word(TILE), "tile": group.word(TILE)}
        sizes |= {"task_steps": code.integer(1), "thread_stride": thread_stride}
        target = out + group.word(FIRST_SLOT) * steps * spec[0].step_bytes
        inputs.encode_gated(code, spec, task % steps, thread, gate=gate, up=up, out=target, **sizes)


def collect(
    code: Code,
    choices: int,
    token: Value,
    thread: Value,
    *,
    slot_of: Address,
    tokens: Value,
    results: Address,
    width: Value,
    rows: Rest,
) -> None:
    """One token's results, back in the order of its choices. `width` is padded to whole steps."""
    out, real = row(rows, 0, token, thread), token.at_most(tokens - 1)
    with code.range(choices) as choice, code.range(4 * width, step=4 * STEP) as at:
        source = results + slot_of.word(real * choices + choice) * 4 * width
        (out + (choice * 4 * width + at)).store((source + at).load(F32, STEP))
