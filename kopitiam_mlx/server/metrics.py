"""llama-server's `/metrics`, in Prometheus's text format."""

from typing import NamedTuple

from starlette.responses import Response

from ..engine.engine import Engine
from .exchange import Exchange

_PREFIX = "llamacpp:"


class _Metric(NamedTuple):
    name: str
    meaning: str
    value: float


async def metrics(exchange: Exchange) -> Response:
    """Handle `GET /metrics`."""
    await exchange.use_model()
    engine = exchange.engine
    lines = [
        *_metric_lines(_counters(engine), kind="counter"),
        *_metric_lines(_gauges(engine), kind="gauge"),
        *_accepted_draft_lines(engine),
    ]
    return Response("".join(f"{line}\n" for line in lines), media_type="text/plain; version=0.0.4")


def _metric_lines(metrics: list[_Metric], kind: str) -> list[str]:
    lines = []
    for metric in metrics:
        lines += _heading(metric.name, metric.meaning, kind)
        lines.append(f"{_PREFIX}{metric.name} {metric.value}")
    return lines


def _accepted_draft_lines(engine: Engine) -> list[str]:
    by_position = engine.metrics.accepted_by_position.copy()  # The engine's thread may be adding to it.
    if not by_position:
        return []
    name = "spec_decode_num_accepted_tokens_per_pos_total"
    lines = _heading(name, "Accepted drafts, by their place among those of their step.", "counter")
    for position, count in sorted(by_position.items()):
        lines.append(f'{_PREFIX}{name}{{position="{position}"}} {count}')
    return lines


def _heading(name: str, meaning: str, kind: str) -> list[str]:
    return [f"# HELP {_PREFIX}{name} {meaning}", f"# TYPE {_PREFIX}{name} {kind}"]


def _counters(engine: Engine) -> list[_Metric]:
    counts = engine.metrics
    accepted = counts.accepted_by_position.copy().total()
    return [
        _Metric("prompt_tokens_total", "Prompt tokens that were run.", counts.prompt_tokens),
        _Metric("prompt_tokens_cached_total", "Prompt tokens that were found in a cache.", counts.cached_tokens),
        _Metric("prompt_seconds_total", "Time in steps that had prefill.", counts.prompt_seconds),
        _Metric("tokens_predicted_total", "Tokens that were generated.", counts.generated_tokens),
        _Metric("tokens_predicted_seconds_total", "Time decoding, summed over requests.", counts.generation_seconds),
        _Metric("n_decode_total", "Steps of the model.", counts.steps),
        _Metric("n_tokens_max", "The longest prompt and reply so far.", counts.longest_sequence),
        _Metric("spec_decode_num_draft_tokens_total", "Drafts that were checked.", counts.drafted_tokens),
        _Metric("spec_decode_num_accepted_tokens_total", "Drafts that were accepted.", accepted),
        _Metric("spec_decode_num_drafts_total", "Times that a request had drafts checked.", counts.draft_checks),
    ]


def _gauges(engine: Engine) -> list[_Metric]:
    counts = engine.metrics
    prefill_rate = _ratio(counts.prompt_tokens, counts.prompt_seconds)
    decoding_rate = _ratio(counts.generated_tokens, counts.generation_seconds)
    batch_size = _ratio(counts.sequences_in_steps, counts.steps)
    return [
        _Metric("prompt_tokens_seconds", "The mean rate of prefill, in tokens a second.", prefill_rate),
        _Metric("predicted_tokens_seconds", "A request's mean rate of decoding, in tokens a second.", decoding_rate),
        _Metric("requests_processing", "Requests that are running.", engine.running_count),
        _Metric("requests_deferred", "Requests that are waiting for a slot or for memory.", engine.waiting_count),
        _Metric("n_busy_slots_per_decode", "The mean number of requests in a step.", batch_size),
        _Metric("engine_asleep", "1 if there is no request, and no kernel is being ranked.", int(engine.is_asleep)),
    ]


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
