"""On a GPU, Python's work on a step is hidden behind the step before it."""

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import kopitiam_mlx as km
from kopitiam_mlx.models.running.runtime import runner_for

from ..helpers.driving import Driver, always_draft
from ..helpers.metal_graphs import operations
from ..helpers.oracle import oracle
from ..helpers.runners import new_cache, segment
from ..helpers.tiny_models import write_tiny


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_the_next_step_is_started_before_the_last_ones_tokens_are_read(name, monkeypatch):
    driver = Driver(oracle(name).path, "mlx")
    replies = [driver.add([seed], 20, temperature=1, seed=seed, top_logprobs=1) for seed in range(3)]
    forward = driver.runner.forward
    tokens_read = []
    monkeypatch.setattr(
        driver.runner, "forward", lambda batch: tokens_read.append(len(replies[0].tokens)) or forward(batch)
    )
    driver.finish()
    assert tokens_read == [0, *range(19)]


@pytest.mark.parametrize("source", ["lookup", "model"])
def test_on_metal_no_array_is_read_before_a_wait_has_covered_it(kernels_win, monkeypatch, tmp_path, source):
    """Such a read would be a wait of its own, with the GPU idle after it."""
    path = write_tiny(tmp_path, "llama", "Q8_0")
    always_draft(monkeypatch, source, (2, 2, 2, 0, 0, 0))
    driver = Driver(path, "metal", speculate=True, draft=path if source == "model" else None)
    options = {"temperature": 0.1, "seed": 0, "top_logprobs": 1, "cache_prompt": False}
    driver.run([5, 6, 5, 6, 5], 14, **options)  # Kernels check themselves on first use, which reads arrays.

    evaluate = mx.eval
    evaluated = []
    uncovered = []

    def noting_eval(*trees):
        evaluated.extend(array for _, array in tree_flatten(trees))
        evaluate(*trees)

    def noting(read):
        def noting_read(array):
            if not any(array is other for other in evaluated):
                uncovered.append(read.__name__)
            return read(array)

        return noting_read

    monkeypatch.setattr(mx, "eval", noting_eval)
    for name in ("__int__", "__float__", "__bool__", "item", "tolist"):
        monkeypatch.setattr(mx.array, name, noting(getattr(mx.array, name)))
    reply = driver.run([5, 6, 5, 6, 5], 14, **options)
    assert reply.usage.drafted
    assert uncovered == []


def test_the_end_of_a_decoding_step_holds_no_kv_buffer(monkeypatch):
    """Metal keeps an operation's inputs until it is done, and the next step would copy any buffer that was kept."""
    driver = Driver(oracle("llama").path, "mlx")
    driver.add([1, 2, 3], 6)
    driver.step()
    depends = mx.depends
    held = []
    monkeypatch.setattr(mx, "depends", lambda array, others: held.extend(others) or depends(array, others))
    driver.step()
    buffers = driver.scheduler.running[0].state.cache.buffers
    assert held
    assert not {id(array) for array in held} & {id(buffer) for buffer in buffers}


class Device:
    """Follows a runner's calls to MLX. Like a GPU that is the bottleneck, it finishes only what has been waited for."""

    def __init__(self, monkeypatch):
        self.unfinished = []  # what has been queued, in order
        self.backlogs = []  # how much was unfinished each time that more was queued
        self._queue = mx.async_eval
        self._wait = mx.eval
        monkeypatch.setattr(mx, "async_eval", self.queue)
        monkeypatch.setattr(mx, "eval", self.wait)

    def queue(self, array):
        self.backlogs.append(len(self.unfinished))
        self.unfinished.append(array)
        self._queue(array)

    def wait(self, *trees):
        waited = {id(array) for _, array in tree_flatten(trees)}
        while any(id(array) in waited for array in self.unfinished):
            self.unfinished.pop(0)
        self._wait(*trees)


def test_each_half_of_a_step_is_queued_while_only_the_half_before_it_runs(monkeypatch):
    """With more unfinished, MLX would copy the KV buffers that those read. With none, the GPU would be idle."""
    runner = runner_for(km.load(oracle("llama").path, backend="mlx")[0])
    cache = new_cache(runner)
    device = Device(monkeypatch)
    for token in range(3):
        runner.forward([segment(cache, [token])])
    assert device.backlogs == [0, 1, 1, 1, 1, 1]


def test_a_step_waits_for_the_whole_of_a_prefill_which_holds_every_buffer(monkeypatch):
    runner = runner_for(km.load(oracle("llama").path, backend="mlx")[0])
    cache = new_cache(runner)
    device = Device(monkeypatch)
    runner.forward([segment(cache, [1, 2], logits_wanted=0)])
    runner.forward([segment(cache, [3])])
    assert device.backlogs == [0, 1, 0, 1]


def test_the_first_half_of_a_step_updates_half_of_the_kv_buffers(monkeypatch):
    runner = runner_for(km.load(oracle("llama").path, backend="mlx")[0])
    cache = new_cache(runner)
    updates = []
    queue = mx.async_eval
    monkeypatch.setattr(
        mx, "async_eval", lambda half: updates.append(operations(half).count("SliceUpdate")) or queue(half)
    )
    runner.forward([segment(cache, [1])])
    assert updates == [len(cache.buffers) // 2] * 2


def test_on_metal_loading_expands_no_scales_that_fused_decoding_would_not_use(gpu, tmp_path):
    model, _ = km.load(write_tiny(tmp_path, "llama", "Q8_0"), backend="metal")
    assert model.runtime.backend.optional_bytes() == 0
