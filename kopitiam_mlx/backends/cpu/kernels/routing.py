"""Routed experts. Each token's choices are sorted into a group for each expert, which then runs as a block does.

A *slot* is one choice's row in the grouped input and output. Each group is padded to whole tiles of its own size.
The numbers of groups and slots are known only once `sort` has run. So the other kernels get tasks for the most that
there could be, and a task beyond the real number returns at once.
"""

from ....jit.compiler import Float, Rest, call
from ....jit.vectors import F32, Address, Code, Value
from ..panels import STRIP
from . import inputs, products
from .maps import load_index
from .tables import operand_row

# The words of a row of `groups`, of a row of `slots`, and of `totals`.
EXPERT, FIRST_SLOT, TILE, TILES, GROUP_WORDS = range(5)
TOKEN, GROUP, SLOT_WORDS = range(3)
GROUP_COUNT, SLOT_COUNT, TOTALS_WORDS = range(3)


def sort(
    code: Code,
    spec: None,
    task: Value,
    thread: Value,
    *,
    chosen: Address,
    token_stride: Value,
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
    """Sort the choices by expert, with a counting sort in a single task. chosen: float32 `[tokens, choices]`.

    `tile_for` has the best tile for each number of tokens, and `cursors` is scratch with a word for each expert. This
    fills `totals`, `groups` and `slots`, and gives `slot_of` each choice's slot.
    """

    def expert_of(choice: Value) -> Value:
        return load_index(chosen + (choice // choices * token_stride + choice % choices * 4), experts)

    # Count each expert's choices.
    with code.range(experts) as expert:
        cursors.set_word(expert, code.integer(0))
    with code.range(tokens * choices) as choice:
        expert = expert_of(choice)
        cursors.set_word(expert, cursors.word(expert) + 1)

    # Lay out a group for each expert that was chosen. Its cursor turns from a count into its next free slot.
    group_count = code.variable(0)
    slot_count = code.variable(0)
    with code.range(experts) as expert, code.when(cursors.word(expert) > 0):
        tile = tile_for.word(cursors.word(expert))
        first_slot = slot_count.value
        tiles = (cursors.word(expert) + tile - 1) // tile
        for word, value in ((EXPERT, expert), (FIRST_SLOT, first_slot), (TILE, tile), (TILES, tiles)):
            groups.set_word(group_count.value * GROUP_WORDS + word, value)
        with code.range(first_slot + tiles * tile, start=first_slot) as slot:
            slots.set_word(slot * SLOT_WORDS + TOKEN, code.integer(0))  # Padding repeats a real token.
            slots.set_word(slot * SLOT_WORDS + GROUP, group_count.value)
        cursors.set_word(expert, first_slot)
        group_count.value += 1
        slot_count.value = first_slot + tiles * tile

    # Give each choice its slot.
    with code.range(tokens * choices) as choice:
        expert = expert_of(choice)
        slot = cursors.word(expert)
        cursors.set_word(expert, slot + 1)
        slots.set_word(slot * SLOT_WORDS + TOKEN, choice // choices)
        slot_of.set_word(choice, slot)
    totals.set_word(GROUP_COUNT, group_count.value)
    totals.set_word(SLOT_COUNT, slot_count.value)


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
    token_stride: Value,
    strips: Value,
    out: Address,
    slot_bytes: Value,
) -> None:
    """Encode one slot's token into its group's input. x: float32 `[tokens, padded columns]`."""
    with code.when(slot < totals.word(SLOT_COUNT)):
        group = groups + slots.word(slot * SLOT_WORDS + GROUP) * 8 * GROUP_WORDS
        source = x + slots.word(slot * SLOT_WORDS + TOKEN) * token_stride
        first_slot = group.word(FIRST_SLOT)
        target = out + first_slot * slot_bytes
        inputs.encode_row(encoding, source, target, slot - first_slot, strips, _input_tile(encoding, group))


def _input_tile(encoding: inputs.Encoding, group: Address) -> Value:
    """The slots in a tile of a group's encoded input. In the bulk kernel's input, they are all one tile."""
    return group.word(TILES) * group.word(TILE) if encoding.is_bulk else group.word(TILE)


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
    expert_bias_bytes: Value,
    records: Value,
    scale: Float,
    bias: Address,
    x: Address,
    x_slot_bytes: Value,
    out: Address,
    out_slot_bytes: Value,
    task_rows: Value,
    task_stride: Value,
    thread_stride: Value,
    token_stride: Value,
    spare: Address,
    spare_stride: Value,
    prefetch: Address,
) -> None:
    """Run one of a group's `group_tasks` tasks of a product, on its expert's weights.

    `entries` has a kernel's address for each size of tile. The kernel is `products.product`, or else `bulk_product`,
    whose arguments are the first of that one's.
    """
    with code.when(task // group_tasks < totals.word(GROUP_COUNT)):
        group = groups + task // group_tasks * 8 * GROUP_WORDS
        expert = group.word(EXPERT)
        first_slot = group.word(FIRST_SLOT)
        call(
            entries.word(group.word(TILE)),
            products.product,
            task % group_tasks,
            thread,
            weights=weights + expert * expert_bytes,
            records=records,
            scale=scale,
            bias=bias + expert * expert_bias_bytes,
            x=x + first_slot * x_slot_bytes,
            tiles=group.word(TILES),
            out=out + first_slot * out_slot_bytes,
            task_rows=task_rows,
            task_stride=task_stride,
            thread_stride=thread_stride,
            token_stride=token_stride,
            spare=spare,
            spare_stride=spare_stride,
            prefetch=prefetch,
        )


def encode_gated(
    code: Code,
    spec: inputs.GatingSpec,
    task: Value,
    thread: Value,
    *,
    totals: Address,
    groups: Address,
    gate: Address,
    up: Address,
    thread_stride: Value,
    out: Address,
    slot_bytes: Value,
    strips: Value,
) -> None:
    """Run `inputs.encode_gated` for one strip of one group."""
    with code.when(task // strips < totals.word(GROUP_COUNT)):
        group = groups + task // strips * 8 * GROUP_WORDS
        inputs.encode_gated(
            code,
            spec,
            task % strips,
            thread,
            gate=gate,
            up=up,
            thread_stride=thread_stride,
            out=out + group.word(FIRST_SLOT) * slot_bytes,
            strips=strips,
            tokens=group.word(TILES) * group.word(TILE),
            tile=_input_tile(spec.encoding, group),
            task_strips=code.integer(1),
        )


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
    """Gather one token's results in the order of its choices. results: float32 `[slots, width]`, in whole strips."""
    out = operand_row(rows, 0, token, thread)
    real_token = token.at_most(tokens - 1)  # A padding token repeats the last real one.
    with code.range(choices) as choice, code.range(4 * width, step=4 * STRIP) as offset:
        source = results + slot_of.word(real_token * choices + choice) * 4 * width
        (out + (choice * 4 * width + offset)).store((source + offset).load(F32, STRIP))
