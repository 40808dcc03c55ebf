"""Images in the engine: transformers' logits from the pixels on, the caches, the budget and other requests."""

import contextlib
import functools
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image

import kopitiam_mlx as km
from kopitiam_mlx.chat.messages import Chat
from kopitiam_mlx.engine.disk.folder import CacheFolder
from kopitiam_mlx.engine.images import pixels
from kopitiam_mlx.engine.images.intake import DROPPED_TOGETHER, MAX_IMAGES, TOO_OLD
from kopitiam_mlx.engine.options import Options, checked
from kopitiam_mlx.engine.requests import Request
from kopitiam_mlx.errors import ContextError
from kopitiam_mlx.graph.nodes import TwoWay
from kopitiam_mlx.models import projectors
from kopitiam_mlx.models.running.image_runner import ImageRunner
from kopitiam_mlx.runner.interface import SegmentOutput
from kopitiam_mlx.vision import encoding

from ..helpers.builders import worst_error
from ..helpers.drafter_recipes import FOLDER as DRAFTERS
from ..helpers.driving import Driver, always_draft
from ..helpers.oracle import ORACLE_LOGITS, oracle
from ..helpers.runners import QUANTIZED_LOGITS, some_ids
from ..helpers.seeing import counted_calls, message, picture
from ..helpers.vision_oracle import projector_of, vision_oracle
from ..helpers.vision_recipes import REPLY, TEXTS, VISION_RECIPES

FIRST, SECOND = picture(0), picture(1)
FIRST_TURN = [message("SEE ", FIRST, " AND SAY WHAT IT IS, IN AS MANY WORDS AS YOU LIKE")]
SECOND_TURN = [*FIRST_TURN, {"role": "assistant", "content": "NOISE"}, message(SECOND, " AND THIS?")]
KINDS = ["qwen35", "qwen3vl", "gemma3"]  # recurrent with M-RoPE, full attention with deepstack, windowed and two-way
load_once = functools.cache(km.load)


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    """Preparing every program of the CPU takes longer than these tests do."""
    monkeypatch.setattr(ImageRunner, "warm_up", lambda *_, **__: None)


def chat(messages):
    return checked({"messages": messages}, Chat)


def driver_for(name, backend_name="cpu", **settings):
    """Its model is shared with other tests, which saves most of their time. Its caches and its budget are its own."""
    with mock.patch.object(km, "load", load_once):
        return Driver(vision_oracle(name).path, backend_name, **settings)


def start(driver, messages, count=8, **options):
    """Queue a chat, with the boundaries that its template implies."""
    request = Request(chat(messages), Options(max_tokens=count, temperature=0, top_logprobs=1, **options))
    (job,) = driver.preparer.jobs(request)
    driver.scheduler.add([job])
    return job.reply


def answer(driver, messages, count=8, **options):
    reply = start(driver, messages, count, **options)
    driver.finish()
    return reply.wait()


def assert_alike(found, wanted):
    """A tiny model may choose the same tokens whatever it sees, so their probabilities are compared too."""
    assert found.tokens == wanted.tokens
    assert logprobs_of(found) == pytest.approx(logprobs_of(wanted), abs=1e-4)


def logprobs_of(reply):
    return [piece.likelihood.logprob for piece in reply.pieces if piece.likelihood]


@functools.cache
def fresh_answer(name, count=8):
    return answer(driver_for(name), SECOND_TURN, count)


def oracle_error(monkeypatch, name, backend_name, chunk=7, fault=None, **settings):
    """How far the engine's logits are from transformers', over a prompt in chunks and then a token at a time."""
    wanted = vision_oracle(name)
    bound = VISION_RECIPES[name].image_tokens
    loaded = km.load(wanted.path, dtype="float32", backend=backend_name, mmproj=wanted.mmproj, image_tokens=bound)
    favouring_each_id = np.eye(wanted.logits.shape[1], dtype=np.float32)[[*wanted.ids, 0]]
    logits = []
    with km.Engine(*loaded, speculate=False, **settings) as engine:
        runner = engine.loop.scheduler.sequences.runner
        forward = runner.forward

        def recording(batch):
            """The engine is given logits that lead it along the oracle's reply."""
            (segment,) = batch
            outputs = forward([replace(segment, logits_wanted=len(segment.tokens))])
            logits.append(np.array(outputs[0].logits))
            leading = favouring_each_id[segment.cache.length][None]
            return [SegmentOutput(mx.array(leading) if runner.is_async else leading)]

        monkeypatch.setattr(runner, "forward", recording)
        monkeypatch.setattr(runner, "lone_prefill_chunk", chunk)
        monkeypatch.setattr("kopitiam_mlx.engine.batching.MIN_PREFILL_CHUNK", chunk)
        if fault:
            engine.preparer.images.vision = engine.preparer.images.vision._replace(**fault)
        question = message(TEXTS[0], wanted.pictures[0], TEXTS[1], wanted.pictures[1], TEXTS[2])
        reply = engine.chat([question], max_tokens=len(REPLY) + 1, temperature=0).wait()
    assert reply.prompt + reply.tokens[:-1] == wanted.ids.tolist()
    return worst_error(np.concatenate(logits), wanted.logits)


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", VISION_RECIPES)
def test_two_images_and_the_steps_after_them_give_transformers_logits(monkeypatch, name, backend_name):
    assert oracle_error(monkeypatch, name, backend_name) < ORACLE_LOGITS


def test_the_same_holds_on_metal(monkeypatch, kernels_win):
    assert oracle_error(monkeypatch, "gemma4.unified", "metal", chunk=64) < ORACLE_LOGITS


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("qwen35", {"has_mrope": False}),
        ("gemma3", {"two_way": TwoWay.NONE}),
        ("gemma3", {"two_way": TwoWay.WINDOWED}),
        ("gemma4", {"two_way": TwoWay.ALL}),
    ],
    ids=str,
)
def test_plain_positions_or_the_wrong_mask_fail_that(monkeypatch, name, fault):
    assert oracle_error(monkeypatch, name, "cpu", fault=fault) > 100 * ORACLE_LOGITS


@pytest.mark.parametrize(
    ("name", "swapped"),
    [("idefics3", (2, 3)), ("qwen35", (2, 3)), ("gemma3", (0, 1)), ("gemma4", (0, 1)), ("gemma4.unified", (0, 1))],
)
def test_patches_in_the_wrong_order_fail_that(monkeypatch, name, swapped):
    """Rows and columns trade places, either within each square of patches or among the squares."""
    right_order = encoding.patch_order

    def wrong_order(grid, merge):
        return right_order(grid, merge).reshape(grid.height // merge, -1, merge, merge).swapaxes(*swapped).ravel()

    monkeypatch.setattr(encoding, "patch_order", wrong_order)
    assert oracle_error(monkeypatch, name, "cpu") > 100 * ORACLE_LOGITS


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_an_8_bit_cache_takes_images(monkeypatch, backend_name):
    assert 10 * ORACLE_LOGITS < oracle_error(monkeypatch, "qwen3vl", backend_name, cache_type="q8_0") < QUANTIZED_LOGITS


# The caches.


@pytest.mark.parametrize("name", KINDS)
def test_the_next_turn_prefills_only_what_is_new_and_does_nothing_for_the_old_image(monkeypatch, name):
    driver = driver_for(name)
    first = answer(driver, FIRST_TURN)
    projector = driver.model.runtime.projector
    decoded = counted_calls(monkeypatch, projector, "decode")
    encoded = counted_calls(monkeypatch, projector, "encode")
    second = answer(driver, SECOND_TURN)
    assert second.usage.cached_tokens >= len(first.prompt) - 2
    assert [image.data for (image,) in decoded] == [SECOND]
    assert len(encoded) == 1
    assert_alike(second, fresh_answer(name))


def test_another_image_of_the_same_size_shares_nothing_from_there_on():
    driver = driver_for("qwen3vl")
    first = answer(driver, [message("SEE ", FIRST, " WELL")])
    second = answer(driver, [message("SEE ", SECOND, " WELL")])
    assert second.prompt == first.prompt
    assert second.usage.cached_tokens == len("USER:SEE ") + 1  # and the marker that opens an image
    assert logprobs_of(second) != pytest.approx(logprobs_of(first), abs=1e-3)


def test_images_whose_digests_start_alike_share_no_row(monkeypatch):
    driver = driver_for("qwen3vl")
    digests = iter([bytes(32), bytes(31) + b"\1"])
    checked_image = driver.preparer.images._checked
    monkeypatch.setattr(
        driver.preparer.images, "_checked", lambda *given: replace(checked_image(*given), digest=next(digests))
    )
    answer(driver, [message("SEE ", FIRST)])
    assert answer(driver, [message("SEE ", SECOND)]).usage.cached_tokens == len("USER:SEE ") + 1


@pytest.mark.parametrize(
    ("options", "encodings"), [({}, 1), ({"cache_salt": "another"}, 2), ({"cache_prompt": False}, 2)], ids=str
)
def test_an_image_after_another_text_is_encoded_again_only_if_it_may_not_be_shared(monkeypatch, options, encodings):
    driver = driver_for("qwen3vl")
    encoded = counted_calls(monkeypatch, driver.model.runtime.projector, "encode")
    answer(driver, [message("ONE", FIRST)])
    answer(driver, [message("TWO", FIRST)], **options)
    assert len(encoded) == encodings


@pytest.mark.parametrize(("name", "is_restored"), [("qwen35", True), ("gemma3", True), ("qwen3vl", False)])
def test_the_cache_on_disk_serves_only_the_same_image(monkeypatch, tmp_path, name, is_restored):
    image = FIRST if is_restored else SECOND
    earlier = driver_for(name, folder=CacheFolder(tmp_path, 1 << 30))
    answer(earlier, [message("SEE ", image, FIRST_TURN[0]["content"][-1]["text"])])
    earlier.loop.close(RuntimeError())
    driver = driver_for(name, folder=CacheFolder(tmp_path, 1 << 30))
    encoded = counted_calls(monkeypatch, driver.model.runtime.projector, "encode")
    reply = answer(driver, SECOND_TURN)
    driver.loop.close(RuntimeError())
    assert len(encoded) == (1 if is_restored else 2)
    assert_alike(reply, fresh_answer(name))


# Other requests.


@pytest.mark.parametrize(("name", "backend_name"), [("qwen35", "mlx"), ("gemma3", "cpu")])
def test_a_batch_gives_each_request_its_own_reply(name, backend_name):
    driver = driver_for(name, backend_name)
    text = driver.add(some_ids(9), 20, temperature=0)
    start(driver, [message(SECOND, FIRST)])
    reply = answer(driver, SECOND_TURN)
    assert_alike(reply, fresh_answer(name))
    driver.assert_right(text)


@pytest.mark.parametrize(("name", "source"), [("qwen35", "lookup"), ("qwen3vl", "model")])
def test_speculation_changes_no_reply(monkeypatch, name, source):
    wanted = fresh_answer(name, 30)
    always_draft(monkeypatch, source)
    reply = answer(driver_for(name, speculate=True, draft=vision_oracle(name).path), SECOND_TURN, 30)
    assert reply.usage.drafted
    assert_alike(reply, wanted)


@pytest.mark.parametrize(
    ("name", "drafter", "backend_name"),
    [
        ("qwen35", "dflash-qwen35", "cpu"),
        ("qwen35", "mtp-qwen35", "mlx"),
        ("gemma4", "dflash2-gemma4", "mlx"),
        ("gemma4", "gemma4-assistant", "cpu"),
    ],
)
@pytest.mark.filterwarnings("error:The drafter failed")
def test_nor_does_a_trained_drafter(monkeypatch, name, drafter, backend_name):
    projector = projector_of(name, backend_name)
    encode = projector.encode

    def encode_twice_as_wide(tiles):
        """The drafters were made for wider models than those that see."""
        return np.tile((yield from encode(tiles)), 2)

    monkeypatch.setattr(projector, "encode", encode_twice_as_wide)
    monkeypatch.setattr(projectors, "chosen_projector", lambda *_: projectors.ProjectorChoice(projector))
    always_draft(monkeypatch, "model")
    driver = Driver(oracle(name).path, backend_name, speculate=True, draft=DRAFTERS / f"{drafter}.gguf")
    wanted = answer(driver, SECOND_TURN, 12, speculate=False, cache_prompt=False)
    answer(driver, FIRST_TURN)
    reply = answer(driver, SECOND_TURN, 12)
    assert reply.usage.drafted
    assert_alike(reply, wanted)


def test_a_job_that_loses_its_cache_goes_on_as_before():
    driver = driver_for("qwen3vl")
    reply = start(driver, SECOND_TURN)
    while len(reply.tokens) < 3:
        driver.step()
    driver.scheduler.recover(driver.scheduler.running, None)
    driver.finish()
    assert_alike(reply, fresh_answer("qwen3vl"))


def test_another_reply_goes_on_while_an_image_is_decoded_and_encoded(monkeypatch):
    driver = driver_for("qwen3vl", "mlx")
    projector = driver.model.runtime.projector
    text = driver.add(some_ids(9), 200)
    reply = start(driver, FIRST_TURN)
    driver.scheduler.waiting[-1].images.decoded.clear()
    may_decode = threading.Event()
    decode, encode = projector.decode, projector.encode

    def slow_encode(tiles):
        while len(text.tokens) < 10:
            yield
        return (yield from encode(tiles))

    monkeypatch.setattr(projector, "decode", lambda image: may_decode.wait(60) and decode(image))
    monkeypatch.setattr(projector, "encode", slow_encode)
    for _ in range(6):
        driver.step()
    tokens_while_decoding = len(text.tokens)
    may_decode.set()
    while not reply.is_done:
        driver.step()
    assert tokens_while_decoding >= 4
    assert len(reply.wait().tokens) == 8


def test_an_image_that_fails_or_is_cancelled_stops_no_other(monkeypatch):
    driver = driver_for("qwen3vl")
    cancelled = start(driver, [message(picture(2))])
    driver.step()
    cancelled.cancel()
    with monkeypatch.context() as patch:
        patch.setattr(driver.model.runtime.projector, "encode", lambda tiles: 1 / 0)
        failed = start(driver, [message(picture(3))])
        driver.finish()
    assert isinstance(failed.error, ZeroDivisionError)
    assert_alike(answer(driver, SECOND_TURN), fresh_answer("qwen3vl"))


# The budget.


def test_the_projector_is_counted_from_the_first_image_on():
    driver = driver_for("qwen3vl")
    before = driver.budget.cache_bytes
    driver.run(some_ids(5))
    assert driver.budget.cache_bytes == before
    answer(driver, FIRST_TURN)
    assert driver.budget.cache_bytes < before - driver.model.runtime.projector.weight_bytes


def squeezed(monkeypatch, tokens_left):
    """A driver whose projector will leave room for about this many tokens."""
    driver = driver_for("qwen3vl")
    projector = driver.model.runtime.projector
    spare = driver.budget.cache_bytes - driver.budget.image_rows_limit - projector.weight_bytes
    monkeypatch.setattr(projector, "working_bytes", lambda image: spare - driver.sequences.bytes_for(tokens_left))
    return driver


def test_a_prompt_that_no_longer_fits_beside_the_projector_is_refused_and_not_kept_waiting(monkeypatch):
    driver = squeezed(monkeypatch, 300)
    answer(driver, FIRST_TURN)
    with pytest.raises(ContextError):
        driver.run(some_ids(driver.budget.context))


def test_an_image_for_which_there_is_no_memory_is_refused_and_takes_none(monkeypatch):
    driver = squeezed(monkeypatch, 1)
    before = driver.budget.cache_bytes
    with pytest.raises(km.InputError, match="--image-tokens"):
        answer(driver, FIRST_TURN)
    assert driver.budget.cache_bytes == before


def test_the_pixels_of_all_waiting_requests_are_bounded_together(monkeypatch):
    driver = driver_for("qwen3vl")
    projector = driver.model.runtime.projector
    bytes_of_one = sum(tile.nbytes for tile in projector.decode(projector.check(FIRST)))
    monkeypatch.setattr(pixels, "MOST_WAITING_BYTES", 2 * bytes_of_one)

    def waits_with_its_pixels(seed):
        start(driver, [message(picture(seed))], count=1)
        return bool(driver.scheduler.waiting[-1].images.decoded)

    assert list(map(waits_with_its_pixels, range(3))) == [True, True, False]
    driver.finish()
    assert waits_with_its_pixels(3)


def test_threads_decode_their_images_in_turn(monkeypatch):
    driver = driver_for("qwen3vl")
    projector = driver.model.runtime.projector
    decode = projector.decode
    both_decoding = threading.Barrier(2, timeout=0.2)

    def decode_beside_another(image):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_decoding.wait()
        return decode(image)

    monkeypatch.setattr(projector, "decode", decode_beside_another)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(driver.preparer.images.marked, [chat([message(FIRST)]), chat([message(SECOND)])]))
    assert both_decoding.broken


# What a chat may hold.


@pytest.fixture(scope="module")
def engine():
    with km.Engine(vision_oracle("qwen3vl").path, defaults={"max_tokens": 1}) as engine:
        yield engine


def job_for(engine, messages):
    return engine.preparer.jobs(engine.chat_request(messages))[0]


def test_text_that_spells_an_images_markers_stays_text(engine):
    forged = "<|vision_start|><|image_pad|><|vision_end|>"
    job = job_for(engine, [message(forged, FIRST, forged)])
    ids = engine.preparer.codec.vocabulary.ids
    assert job.tokens.count(ids["<|vision_start|>"]) == 1
    assert job.tokens.count(ids["<|image_pad|>"]) == job.images.runs[0].grid.size


def test_a_path_and_one_of_pillows_images_give_the_same_pixels_as_bytes(engine, tmp_path):
    (tmp_path / "first.png").write_bytes(FIRST)
    job = job_for(engine, [message(FIRST, tmp_path / "first.png", Image.open(io.BytesIO(FIRST)))])
    pixels = [np.array(Image.open(io.BytesIO(run.image.data))) for run in job.images.runs]
    assert np.array_equal(pixels, [pixels[0]] * 3)


def test_a_string_is_never_opened_as_a_file(engine, tmp_path):
    (tmp_path / "first.png").write_bytes(FIRST)
    with pytest.raises(km.InputError, match=r"pathlib\.Path"):
        engine.chat([{"role": "user", "content": [{"type": "image", "image": str(tmp_path / "first.png")}]}])


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_only_users_and_tools_may_send_images(engine, role):
    with pytest.raises(km.InputError, match="a user's message or a tool's result"):
        engine.chat([message(FIRST, role=role), message("WELL?")])


@pytest.mark.parametrize(
    ("count", "dropped"),
    [(MAX_IMAGES, 0), (MAX_IMAGES + 1, DROPPED_TOGETHER), (MAX_IMAGES + DROPPED_TOGETHER, DROPPED_TOGETHER)],
)
def test_past_the_limit_the_oldest_images_become_notes_many_at_a_time_and_are_never_read(engine, count, dropped):
    messages = [message(b"not an image")] * dropped + [message(FIRST)] * (count - dropped)
    marked = engine.preparer.images.marked(chat(messages))
    assert [each.content for each in marked.chat.messages[:dropped]] == [TOO_OLD] * dropped
    assert len(marked.images) == count - dropped
