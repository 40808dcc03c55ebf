"""How each coding agent is pointed at a server, through its arguments and its environment alone."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

PROVIDER = "kopitiam"
KEY_VARIABLE = "KOPITIAM_API_KEY"  # The key is never an argument, since other users can read those.
_MOST_REPLY_TOKENS = 32_000
_PATIENCE_MS = 3_600_000  # A long prompt can take a local model many minutes.
_CLAUDE_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# These would send its requests to a cloud, or give our server the user's own key.
_CLAUDE_CLEARED_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)


class LocalService(NamedTuple):
    """What an agent is told about the server and its model."""

    url: str
    key: str
    model: str
    context: int
    has_vision: bool

    @property
    def reply_tokens(self) -> int:
        """An agent keeps this much of the context free for a reply."""
        return min(self.context // 4, _MOST_REPLY_TOKENS)


class Invocation(NamedTuple):
    """The arguments that go before the user's own, and the variables that are added to the environment."""

    arguments: list[str]
    variables: dict[str, str]


def _claude(service: LocalService, private_folder: Path) -> Invocation:
    variables = {
        **dict.fromkeys(_CLAUDE_MODEL_VARIABLES, service.model),
        **dict.fromkeys(_CLAUDE_CLEARED_VARIABLES, ""),
        "ANTHROPIC_BASE_URL": service.url,
        "ANTHROPIC_AUTH_TOKEN": service.key,
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(service.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(service.reply_tokens),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # It varies and starts the prompt, which would defeat the prefix cache.
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # The `env` in the user's settings would override the environment, and this file overrides that in turn.
    settings = private_folder / "settings.json"
    settings.write_text(json.dumps({"env": variables}))
    return Invocation(["--settings", str(settings)], variables)


def _codex(service: LocalService, private_folder: Path) -> Invocation:
    settings = {
        "model": service.model,
        "model_provider": PROVIDER,
        "model_context_window": service.context,
        "model_auto_compact_token_limit": service.context - service.reply_tokens,
        "web_search": "disabled",  # It is a tool that OpenAI's own servers run.
        f"model_providers.{PROVIDER}.name": PROVIDER,
        f"model_providers.{PROVIDER}.base_url": f"{service.url}/v1",
        f"model_providers.{PROVIDER}.env_key": KEY_VARIABLE,
        f"model_providers.{PROVIDER}.stream_idle_timeout_ms": _PATIENCE_MS,
    }
    arguments = []
    for name, value in settings.items():
        arguments += ["-c", f"{name}={json.dumps(value)}"]  # These values are the same in JSON and in TOML.
    return Invocation(arguments, {KEY_VARIABLE: service.key})


def _opencode(service: LocalService, private_folder: Path) -> Invocation:
    model = {
        "limit": {"context": service.context, "output": service.reply_tokens},
        "modalities": {"input": ["text", "image"] if service.has_vision else ["text"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{service.url}/v1", "apiKey": service.key, "timeout": _PATIENCE_MS},
        "models": {service.model: model},
    }
    settings = {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        "model": f"{PROVIDER}/{service.model}",
        "small_model": f"{PROVIDER}/{service.model}",
    }
    return Invocation([], {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


class Agent(NamedTuple):
    """A coding agent. `invocation` may write files to a folder that only the user can read, and that is removed."""

    package: str  # on npm
    invocation: Callable[[LocalService, Path], Invocation]


# Each goes by the name of its program.
AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
