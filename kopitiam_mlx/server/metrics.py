"""llama-server's `/metrics`, in Prometheus's text format."""

from typing import NamedTuple

from starlette.responses import Response

from ..engine.engine import Engine
from ..support.text import printable
from .exchange import Exchange

_PREFIX = "llamacpp:"


class _Metric(NamedTuple):
    name: str
    meaning: str
    value: float
    labels: tuple[str, ...] = ()


async def metrics(exchange: Exchange) -> Response:
    """Handle `GET /metrics`. Several models are told apart by a label, unless `?model=` names one."""
    await exchange.wait_for_start()
    name = exchange.request.query_params.get("model")
    models = [exchange.find_model(name)] if name else exchange.service.pool.models
    families: dict[str, list[str]] = {}  # Prometheus wants all the lines of a metric together.
    for model in models:
        model_labels = [_label("model", model.name)] if len(models) > 1 else []
        for kind, measured in _metrics_by_kind(model.engine).items():
            for metric in measured:
                labels = ",".join([*model_labels, *metric.labels])
                series = f"{metric.name}{{{labels}}}" if labels else metric.name
                families.setdefault(metric.name, _heading(metric, kind)).append(f"{_PREFIX}{series} {metric.value}")
    text = "".join(f"{line}\n" for lines in families.values() for line in lines)
    return Response(text, media_type="text/plain; version=0.0.4")


def _metrics_by_kind(engine: Engine | None) -> dict[str, list[_Metric]]:
    is_loaded = _Metric("model_loaded", "1 if the model is in memory.", int(engine is not None))
    if engine is None:
        return {"gauge": [is_loaded]}
    return {"counter": [*_counters(engine), *_accepted_drafts(engine)], "gauge": [*_gauges(engine), is_loaded]}


def _label(name: str, value: object) -> str:
    escaped = printable(value).replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}="{escaped}"'


def _heading(metric: _Metric, kind: str) -> list[str]:
    return [f"# HELP {_PREFIX}{metric.name} {metric.meaning}", f"# TYPE {_PREFIX}{metric.name} {kind}"]


def _accepted_drafts(engine: Engine) -> list[_Metric]:
    by_position = engine.metrics.accepted_by_position.copy()  # The engine's thread may be adding to it.
    name = "spec_decode_num_accepted_tokens_per_pos_total"
    meaning = "Accepted drafts, by their place among those of their step."
    return [_Metric(name, meaning, by_position[place], (_label("position", place),)) for place in sorted(by_position)]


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
