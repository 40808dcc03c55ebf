"""Macs for the tests to be: their answers about themselves, the simulator for a GPU, and a GPU's arithmetic."""

import functools
import types
from unittest import mock

import mlx.core as mx
from mlx_lm.models import gated_delta, ssm

from kopitiam_mlx.backends.metal import checks, choice, kernels, variants
from kopitiam_mlx.backends.metal.fusing import kernel as fused_kernel
from kopitiam_mlx.bench.hardware import limits
from kopitiam_mlx.reference import accuracy
from kopitiam_mlx.support import host

from .metal_simulator import Simulator


class Mac(host.Host):
    """Only the raw answers are replaced, so all that is derived from them runs as it would on a Mac."""

    def __init__(self, chip, gibibytes, cores, tf32=False, virtual=False):
        self.chip = chip
        self.total = gibibytes << 30
        self.cores = cores
        self.tf32 = tf32
        self.virtual = virtual

    def system(self):
        return "macOS 26.1 arm64"

    def sysctl(self, name):
        answers = {"machdep.cpu.brand_string": self.chip, "kern.hv_vmm_present": int(self.virtual)}
        answers["hw.nperflevels"] = len(self.cores)
        for level, (kind, count) in enumerate(self.cores.items()):
            answers |= {f"hw.perflevel{level}.name": kind, f"hw.perflevel{level}.physicalcpu": count}
        return str(answers.get(name, ""))

    def sysfs(self, pattern):
        return []

    def cpu_count(self):
        return sum(self.cores.values())

    def allowed_cpus(self):
        raise AttributeError("macOS has no sched_getaffinity")

    def memory(self):
        return self.total, self.total // 4

    def gpu(self):
        return host.Gpu("Apple Paravirtual device" if self.virtual else self.chip, self.total * 2 // 3)

    def gpu_is_default(self):
        return True


M1 = functools.partial(Mac, "Apple M1", 8, {"Performance": 4, "Efficiency": 4})
M5 = functools.partial(Mac, "Apple M5", 16, {"Super": 4, "Efficiency": 6}, tf32=True)
RUNNER = functools.partial(Mac, "Apple M1 (Virtual)", 7, {"Standard": 3}, virtual=True)  # GitHub's


def forget_kernels():
    """Drop the kernels that were built, so that the next use takes the current source and launch."""
    variants.kernel.cache_clear()
    kernels._compiled_launcher.cache_clear()
    kernels._recurrence_kernel.cache_clear()
    fused_kernel.launcher.cache_clear()


def break_source(monkeypatch, file, right, wrong):
    """Seed a fault in one of the `.metal` files."""
    source = variants.source
    assert right in source(file)
    monkeypatch.setattr(variants, "source", lambda name: source(name).replace(right, wrong if name == file else right))


def forget_metal(monkeypatch):
    """Start again as a new process does, with nothing checked or chosen."""
    monkeypatch.setattr(checks, "results", {})
    monkeypatch.setattr(choice, "chooser", choice.Chooser())
    forget_kernels()


def ordered_by(order):
    """Within this, nothing is timed, and each contest takes the first usable name in `order(contest)`."""
    return mock.patch.multiple(
        choice.Chooser, order=lambda chooser, contest: order(contest), is_ranked=lambda chooser, contest: True
    )


def kernels_first():
    """Within this, our kernels are chosen wherever they are right."""
    return ordered_by(lambda contest: sorted(contest.names, key=lambda name: not contest.is_kernel(name)))


def become(monkeypatch, mac):
    """Make this process run as that Mac, and return the simulator that is its GPU."""
    simulator = Simulator()
    monkeypatch.setattr(host, "current", mac)
    monkeypatch.setattr(mx.fast, "metal_kernel", simulator.metal_kernel)
    monkeypatch.setattr(kernels, "compiled_for_ever", lambda launch: launch)  # The simulator needs real arrays.
    monkeypatch.setattr(accuracy, "uses_tf32", functools.cache(accuracy.uses_tf32.__wrapped__))
    monkeypatch.setattr(limits, "probe", functools.cache(limits.probe.__wrapped__))
    monkeypatch.setattr(limits, "SQUARE", 64)  # This "GPU" is MLX's slow matmul on the CPU.
    monkeypatch.setattr(mx.array, "__matmul__", _as_on_a_gpu(mx.matmul, mac.tf32))
    for name in ("quantized_matmul", "gather_qmm", "gather_mm"):
        monkeypatch.setattr(mx, name, _as_on_a_gpu(getattr(mx, name), mac.tf32))
    _simulate_mlx_lms_kernels(monkeypatch, simulator)
    forget_metal(monkeypatch)
    return simulator


def _simulate_mlx_lms_kernels(monkeypatch, simulator):
    """mlx-lm makes its kernels as it is imported, and only if there is Metal. They use more than our subset of MSL."""
    lenient = Simulator(strict=False)
    lenient.launches = simulator.launches
    on_a_mac = types.SimpleNamespace(**vars(mx))
    on_a_mac.default_device = lambda: mx.gpu
    on_a_mac.metal = types.SimpleNamespace(is_available=lambda: True)
    on_a_mac.fast = types.SimpleNamespace(
        rms_norm=lambda *given: mx.fast.rms_norm(*given), metal_kernel=lenient.metal_kernel
    )
    monkeypatch.setattr(ssm, "mx", on_a_mac)
    monkeypatch.setattr(gated_delta, "mx", on_a_mac)
    monkeypatch.setattr(ssm, "_ssm_kernel", ssm.make_ssm_kernel())
    monkeypatch.setattr(gated_delta, "_gated_delta_kernel", gated_delta._make_gated_delta_kernel())
    monkeypatch.setattr(gated_delta, "_gated_delta_kernel_masked", gated_delta._make_gated_delta_kernel(has_mask=True))
    monkeypatch.setattr(gated_delta, "_gated_delta_kernel_packed", gated_delta._make_gated_delta_packed_kernel())


def _as_on_a_gpu(product, tf32):
    """Sums are in float32 whatever the dtype. With TF32, a float32 x of several rows keeps 10 bits of each fraction."""

    @functools.wraps(product)
    def multiply(x, weights, *rest, **options):
        dtype = x.dtype if weights.dtype == mx.uint32 else mx.result_type(x, weights)
        if tf32 and dtype == mx.float32 and x.size > x.shape[-1]:
            x = (x.astype(dtype).view(mx.uint32) & 0xFFFFE000).view(dtype)
        return product(x.astype(mx.float32), weights, *rest, **options).astype(dtype)

    return multiply
