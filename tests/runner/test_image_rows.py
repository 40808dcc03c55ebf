"""Image rows, M-RoPE and deepstack in the runners, on the rows that transformers' towers gave."""

from types import SimpleNamespace

import numpy as np

import kopitiam_mlx as km
from kopitiam_mlx.graph.images import hidden_input_for, with_image_rows
from kopitiam_mlx.graph.interpreter import interpret
from kopitiam_mlx.models.running.runtime import runner_for, traced
from kopitiam_mlx.runner.interface import Segment

from ..helpers.builders import worst_error
from ..helpers.oracle import ORACLE_LOGITS
from ..helpers.runners import logits_alone, new_cache, segment
from ..helpers.vision_oracle import vision_oracle

ORACLE = vision_oracle("qwen3vl")
ROW_ID = 318
IS_IMAGE = ORACLE.ids == ROW_ID
DEEPSTACK_LAYERS = 2


def positions_and_cells():
    grids = iter([(3, 6), (5, 3)])
    positions = []
    cells = []
    position = 0
    while len(positions) < len(IS_IMAGE):
        grid = next(grids) if IS_IMAGE[len(positions)] else (1, 1)
        cells += np.ndindex(grid)
        positions += [position] * (grid[0] * grid[1])
        position += max(grid)
    return positions, np.array(cells)


def test_the_interpreted_graph_gives_transformers_logits():
    graph = with_image_rows(traced(km.load(ORACLE.path, backend="cpu")[0]), DEEPSTACK_LAYERS)
    positions, cells = positions_and_cells()
    given = hidden_input_for(IS_IMAGE, ORACLE.rows)
    found = interpret(graph.logits, ORACLE.ids, positions=positions, cells=cells, hidden_input=given)
    assert worst_error(found, ORACLE.logits) < ORACLE_LOGITS


def test_a_step_with_images_and_another_sequences_text_gives_both_their_logits(backend):
    model = km.load(ORACLE.path, dtype="float32", backend=backend)[0]
    model.runtime.projector = SimpleNamespace(deepstack_layers=DEEPSTACK_LAYERS)
    runner = runner_for(model)
    positions, cells = positions_and_cells()
    ids = np.where(IS_IMAGE, -1, ORACLE.ids).tolist()
    with_images = Segment(new_cache(runner), ids, positions, len(ids), image_rows=ORACLE.rows, cells=cells)
    outputs = runner.forward([with_images, segment(new_cache(runner), [5, 6])])
    assert worst_error(outputs[0].logits, ORACLE.logits) < ORACLE_LOGITS
    assert np.array_equal(outputs[1].logits, logits_alone(runner, [5, 6]))
