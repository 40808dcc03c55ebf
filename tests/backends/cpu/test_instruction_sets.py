import re

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends import cpu
from kopitiam_mlx.backends.cpu import instruction_sets
from kopitiam_mlx.backends.cpu.instruction_sets import INSTRUCTION_SETS
from kopitiam_mlx.backends.cpu.kernels import bulk_products, products
from kopitiam_mlx.backends.cpu.kernels.attention import AttentionSpec
from kopitiam_mlx.backends.cpu.kernels.heads import KvFormat
from kopitiam_mlx.backends.cpu.kernels.split_attention import attend_split
from kopitiam_mlx.backends.cpu.lowering.body import Body
from kopitiam_mlx.backends.cpu.panels import Layout
from kopitiam_mlx.formats.form import Coded
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.formats.types import FORMATS
from kopitiam_mlx.graph.nodes import QUANTIZED
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.cache_types import CacheType

from ...helpers import cross_compiling as cross
from ...helpers.builders import assert_right, normal, random_block, worst_error
from ...helpers.runners import QUANTIZED_LOGITS, logits_alone
from ...helpers.tiny_models import IDS, reference_logits, write_tiny

NATIVE = [isa.name for isa in instruction_sets.available()]
EXPECTED_INSTRUCTIONS = {
    "avx512-vnni": (r"vpdpbusd.*zmm", r"vpshufb.*zmm", r"vfmadd.*zmm"),
    "avx2": (r"vpmaddubsw.*ymm", r"vpshufb.*ymm", r"vfmadd.*ymm"),
    "arm-dot": (r"sdot", r"tbl", r"fmla"),
    "portable": (r"pmullw", r"pcmpeqb|pcmpgtb", r"mulps"),
}


@pytest.fixture(params=[*NATIVE, pytest.param("arm-dot under qemu", marks=pytest.mark.arm)])
def isa(request, monkeypatch):
    if request.param in NATIVE:
        monkeypatch.setenv("KOPITIAM_ISA", request.param)
    else:
        monkeypatch.setattr(instruction_sets, "chosen", lambda: INSTRUCTION_SETS["arm-dot"])
        monkeypatch.setattr(cpu.prefetching, "LEAST_BYTES", float("inf"))  # Its timing would run Arm's code here.
        for module in (cpu, cpu.rows, cpu.lowering.section):
            monkeypatch.setattr(module, "Program", cross.EmulatedProgram)


def exact_in_int8(tokens, columns):
    """Each strip's peak is 127 and the rest are whole, so rounding changes nothing and the sums can be held to 1e-5."""
    x = np.random.default_rng(0).integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, ::32] = 127
    return x


@pytest.mark.parametrize("name", FORMATS)
def test_every_type_multiplies_exactly(isa, name):
    matrix = random_matrix(name, (45, 768))
    x = exact_in_int8(3, 768)
    assert worst_error(cpu.CpuLinear(matrix)(mx.array(x)), km.reference.linear(x.astype(float), matrix)) < 1e-5


@pytest.mark.parametrize("name", ["Q4_1", "Q5_0", "Q6_K", "Q8_0", "IQ4_NL", "IQ3_XXS", "MXFP4"])
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x80, 0xFF])
def test_the_largest_codes_and_inputs_do_not_saturate(isa, name, byte):
    stored = FORMATS[name]
    raw = random_matrix(name, (32, 256)).raw().copy()
    blocks = raw.reshape(-1, stored.block_bytes)
    if name == "Q6_K":  # Its float16 scale comes last.
        blocks[:, :-2] = byte
    else:
        scale_bytes = 4 if stored.form.has_min else 2
        blocks[:, scale_bytes:] = byte
    matrix = km.QuantizedMatrix.from_bytes(name, name, raw)
    # The bulk kernel rounds to a 126th of what a block could hold. IQ3_XXS's least value is 4, and its greatest 62.
    bulk_limit = (62 / 4 / 2 if name == "IQ3_XXS" else 1) / 126
    for tokens, limit in ((3, 1e-4), (33, bulk_limit)):
        x = np.resize(np.float32([127, -127]), (tokens, 1)) * np.ones(256, np.float32)
        assert worst_error(cpu.CpuLinear(matrix)(mx.array(x)), km.reference.linear(x.astype(float), matrix)) < limit


@pytest.mark.parametrize("name", [name for name, stored in FORMATS.items() if stored.block_weights == 256])
def test_the_bulk_kernels_weights_are_within_rounding_of_the_real_ones(isa, name):
    """The inputs pick out single weights. A step of rounding is under a 126th of what a block could hold."""
    matrix = random_matrix(name, (45, 512))
    wanted = km.reference.dequantize(matrix).T[::3]
    found = np.array(cpu.CpuLinear(matrix)(mx.array(np.eye(512, dtype=np.float32)[::3])))
    peaks = np.abs(km.reference.dequantize(matrix)).reshape(45, 2, 256).max(axis=-1).T.repeat(256, axis=0)[::3]
    assert (np.abs(found - wanted) <= 1.5 * peaks / 126).all()
    assert abs(((found - wanted) / peaks).mean()) < 0.05 / 126
    if "TQ" not in name:  # Ternary weights may survive the rounding exactly.
        was_rounded = np.abs(found - wanted).max() > 1e-4 * peaks.min()
        assert was_rounded == instruction_sets.chosen().has_dot


def test_a_long_input_is_right_in_any_mix_of_types_and_keeps_nan_to_its_row(isa):
    for types in (("Q4_K", "Q4_K", "Q6_K"), ("Q5_0", "IQ4_XS", "Q2_K"), ("Q3_K", "F16", "Q8_0")):
        block = km.GatedMLP(random_block(types, 256, 512), "cpu")
        x = normal(40, 256)
        assert_right(block, x)
        x[7, 3] = float("nan")
        assert np.flatnonzero(~np.isfinite(block(x)).all(axis=1)).tolist() == [7]


@pytest.mark.parametrize("tokens", [1, 2, 5, 11, 33])
def test_the_block_is_right_at_every_tile_size(isa, tokens):
    assert_right(km.GatedMLP(random_block(("Q4_0", "Q4_1", "Q6_K"), 96, 256, "gelu"), "cpu"), normal(tokens, 96))
    assert_right(km.GatedMLP(random_block(("F16", "BF16", "F32"), 50, 70), "cpu"), normal(tokens, 50, dtype=mx.float16))


def test_rows_are_looked_up(isa):
    matrix = random_matrix("Q4_K", (45, 256))
    ids = [44, 0, 17]
    linear = cpu.CpuLinear(matrix)
    assert worst_error(linear.lookup(mx.array(ids), mx.float32), km.reference.dequantize(matrix)[ids]) < 1e-6
    with pytest.raises(km.InputError, match="has only 45"):
        linear.lookup(mx.array([45]), mx.float32)


def test_a_whole_model_is_right(isa, tmp_path, monkeypatch):
    path = write_tiny(tmp_path, "gemma3")
    # The caches' addresses mean nothing under the emulator.
    monkeypatch.setattr(Body, "_append_to_caches", lambda *_: [])
    model, _ = km.load(path, dtype="float16", backend="cpu")
    wanted = reference_logits(path)
    for length in (40, 12):  # each kind of attention
        assert worst_error(model(IDS[:, :length]), wanted[:, :length]) < 3e-3


@pytest.mark.parametrize("head_size", [24, 128])
def test_a_quantized_cache_is_right(isa, tmp_path, monkeypatch, head_size):
    path = write_tiny(tmp_path, "llama", head_size=head_size)
    monkeypatch.setattr(Body, "_append_to_caches", lambda *_: [])
    runner = runner_for(km.load(path, dtype="float32", backend="cpu")[0], cache_type=CacheType.Q8_0)
    ids = IDS[0].tolist()
    prefilled = logits_alone(runner, ids, is_prompt=True)
    assert worst_error(prefilled, reference_logits(path)[0]) < QUANTIZED_LOGITS
    # Prefill widens the same codes to floats, so it shows what decoding's integers lose.
    assert np.median(km.reference.accuracy.row_errors(logits_alone(runner, ids), prefilled)) < 1e-3


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_decoding_multiplies_a_quantized_cache_in_integers(name):
    kv_format = KvFormat(INSTRUCTION_SETS[name], heads=2, size=64, dtype=QUANTIZED)
    text = cross.assembly(attend_split, AttentionSpec(8, kv_format, kv_format), name)
    assert re.search("sdot" if name == "arm-dot" else "pmaddwd|vpdpwssd", text)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_each_set_compiles_to_its_vector_instructions(name):
    isa = INSTRUCTION_SETS[name]
    dot, lookup, multiply = EXPECTED_INSTRUCTIONS[name]
    for type_name in ("Q4_K", "Q8_0", "IQ4_XS", "NVFP4", "F16"):
        form = FORMATS[type_name].form
        text = cross.assembly(products.product, products.ProductSpec(Layout(form, isa), tile=2), name)
        assert re.search(multiply, text), type_name
        if isinstance(form, Coded):
            assert re.search(dot, text), type_name
            if form.codebook:
                assert re.search(lookup, text), type_name
        assert not re.search(r"\n\t(callq?|bl)\t", text), "a kernel may not depend on a runtime library"


def test_a_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("KOPITIAM_ISA", next(name for name in INSTRUCTION_SETS if name not in NATIVE))
    with pytest.raises(km.UnsupportedError, match="this CPU has only"):
        km.GatedMLP(random_block(), "cpu")


@pytest.mark.parametrize(("type_name", "most"), [("Q4_0", 155), ("Q8_0", 140), ("Q4_K", 200), ("Q6_K", 270)])
def test_the_arm_kernel_wastes_no_vector_instructions(type_name, most):
    """For one strip of six tokens, of which 96 are the dot products themselves."""
    layout = Layout(FORMATS[type_name].form, INSTRUCTION_SETS["arm-dot"])
    blocks = re.split(r"\n\.?LBB", cross.assembly(products.product, products.ProductSpec(layout, tile=6), "arm-dot"))
    (inner,) = (block for block in blocks if "sdot" in block)
    assert 96 < len(re.findall(r"\n\t(?!ld|st|mov)\w+\tv\d", inner)) <= most


@pytest.mark.parametrize("kernel", [products.product, bulk_products.bulk_product])
def test_the_arm_kernels_for_q6_k_spill_no_vectors(kernel):
    layout = Layout(FORMATS["Q6_K"].form, INSTRUCTION_SETS["arm-dot"])
    text = cross.assembly(kernel, products.ProductSpec(layout, tile=6), "arm-dot")
    (inner,) = (block for block in re.split(r"\n\.?LBB|\n\tb\.", text) if "sdot" in block)
    assert not re.findall(r"\t(?:ld|st)\w+\t[qds]\d.*\[sp", inner)
