"""Writes the JSON Schemas and docs/reference/ from the product's own source: `make schemas`."""

import json
from pathlib import Path
from typing import Any

from adapterbench.schema.result import Result
from adapterbench.settings import values
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import packaged_defaults
from schemas.descriptions import own_descriptions
from schemas.reference import pages

HERE = Path(__file__).parent
DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
COMMENTS: dict[str, Any] = {"^_": {}}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def settings_schema() -> dict[str, Any]:
    """Returns the schema of one layer of settings, which may leave any key to the layers below."""
    schema: dict[str, Any] = _standard(BenchmarkConfig.model_json_schema())
    for part in (schema, *schema["$defs"].values()):
        part.pop("required", None)
        part["patternProperties"] = COMMENTS
    for name, part in schema["$defs"].items():
        for key, text in own_descriptions(getattr(values, name)).items():
            if text:
                part["properties"][key]["description"] = text
    meanings = own_descriptions(BenchmarkConfig)
    settings = schema["properties"]
    for key, setting in settings.items():
        setting |= {"default": packaged_defaults().values[key], "description": meanings[key]}
    for key in ("dataset", "images"):
        settings[key]["anyOf"].insert(0, {"type": "string"})
    settings["category_generation_params"]["patternProperties"] = COMMENTS
    settings["$schema"] = {"type": "string"}
    return (
        DIALECT
        | schema
        | {"title": "adapterbench settings", "description": "See docs/reference/settings.md."}
    )


def result_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _standard(Result.model_json_schema())
    return (
        DIALECT
        | schema
        | {"title": "adapterbench result", "description": "See docs/reference/results.md."}
    )


def files() -> dict[Path, str]:
    schemas = {"benchmark_params": settings_schema(), "result": result_schema()}
    return {
        HERE / f"{name}.schema.json": json.dumps(schema, indent=1) + "\n"
        for name, schema in schemas.items()
    }


def _standard(node: Any) -> Any:
    """pydantic titles every field, and keeps its own names for the bounds of a converted number."""
    if isinstance(node, list):
        return [_standard(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        _BOUNDS.get(k, k): _standard(v) for k, v in node.items() if k not in ("title", "default")
    }


if __name__ == "__main__":
    for path, text in (files() | pages()).items():
        path.write_text(text, encoding="utf-8")
