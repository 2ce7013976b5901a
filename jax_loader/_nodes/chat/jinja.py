"""Compiles a chat template as `transformers` does: in Jinja's sandbox, with the same settings and helpers."""

import functools
import json
from typing import Any

from jax_loader._base.checks import require

MARK = "\ufdd0generation"  # Around each rendered `{% generation %}` block. Unicode keeps U+FDD0 out of all text.


@functools.lru_cache(maxsize=16)
def compiled(source: str) -> Any:
    jinja2, _, _ = (require(name, extra="chat", purpose="chat") for name in ("jinja2", "jinja2.ext", "jinja2.sandbox"))

    class Generation(jinja2.ext.Extension):  # type: ignore[name-defined]
        tags = frozenset(["generation"])

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
            return jinja2.nodes.CallBlock(self.call_method("marked"), [], [], body)

        def marked(self, caller: Any) -> str:
            return f"{MARK}{caller()}{MARK}"

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"], environment.globals["raise_exception"] = _to_json, _refuse
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> None:
    raise ValueError(message)
