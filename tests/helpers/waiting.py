"""Taking the waiting out of the harness."""

from kopitiam_mlx.bench.contenders import servers
from kopitiam_mlx.bench.hardware import load, machine
from kopitiam_mlx.bench.measure import block_run, footprint, sampling


def skip_waiting(monkeypatch):
    """Make each sample one call, on a machine that is never busy."""
    for name in ("SAMPLE_SECONDS", "REWARM_SECONDS", "WARM_UP_SECONDS", "QUIET_POLLS"):
        monkeypatch.setattr(sampling, name, 0)
    monkeypatch.setattr(load, "watch", lambda helpers: lambda: False)
    monkeypatch.setattr(footprint, "peak_bytes", lambda *arguments: footprint.peak_here(*arguments, None))
    monkeypatch.setattr(machine, "rotation_bytes", lambda: 1 << 18)
    monkeypatch.setattr(block_run, "SKIP_ABOVE_SECONDS", 1e9)
    monkeypatch.setattr(servers, "PEER_SETTLING_SECONDS", 0)
