"""The program that renders chat templates, a line of JSON in and a line out. `sandbox.py` runs it."""

import datetime
import functools
import json
import re
import signal
import sys
from typing import Any, NoReturn

import jinja2.sandbox


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    jinja = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters |= {"tojson": _to_json, "from_json": json.loads}
    jinja.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    # A `generation` block only marks text for training.
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    return jinja.from_string(re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source))


def main(seconds: int, most_characters: int) -> None:
    for line in sys.stdin.buffer:
        signal.alarm(seconds)  # It ends this process, even if the parent is gone.
        try:
            source, variables = json.loads(line)
            answer = {"text": _compiled(source).render(variables)}
            if len(answer["text"]) > most_characters:
                answer = {"error": f"its text is over the limit of {most_characters:,} characters"}
        except Exception as error:  # A template can raise anything.
            answer = {"error": (str(error) or type(error).__name__)[:500]}
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
