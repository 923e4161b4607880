"""The one place that reads JSON: parsing, limits, the letter case of keys, and the schemas."""

import json
import os
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, TypeAlias

import json5
import jsonschema
import numpy as np

from parallel_ad.architecture.faults import ArchitectureError, Findings
from parallel_ad.suggestions import nearest, suggestion

MAX_FILE_BYTES = 2**20
MAX_NESTING = 32
_TOO_DEEP = f"lists and objects nest more than {MAX_NESTING} deep, which is the limit."

Json: TypeAlias = Any


@dataclass(frozen=True)
class Document:
    name: str
    content: Json


Origin: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Document


def read(origin: Origin, kind: str) -> Document:
    """Parse a file, or copy a dict. `kind` names a dict in messages."""
    if isinstance(origin, Document):
        return origin
    name = kind if isinstance(origin, Mapping) else os.fspath(origin)
    try:
        if isinstance(origin, Mapping):
            content = json.loads(json.dumps(dict(origin), default=_plain))
        else:
            content = json5.loads(_text_of(name), allow_duplicate_keys=False)
        _check_values(content, MAX_NESTING)
    except RecursionError:
        raise ArchitectureError(f"{name}: {_TOO_DEEP}") from None
    except UnicodeDecodeError as error:
        raise ArchitectureError(
            f"{name}: byte {error.start} is not UTF-8; save as UTF-8."
        ) from None
    except ValueError as error:
        cause = str(error).replace("<string>:", "not valid JSON at line ")
        raise ArchitectureError(f"{name}: {cause}") from None
    return Document(name, content)


def _text_of(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    if not (text := data.decode("utf-8-sig")).strip():
        raise ValueError("the file is empty.")
    return unicodedata.normalize("NFC", text)  # Names that look alike are alike.


def _plain(value: object) -> Json:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise ValueError(f"a {type(value).__name__} has no JSON form.")


def _check_values(value: Json, depth: int) -> None:
    if isinstance(value, dict | list):
        if not depth:
            raise ValueError(_TOO_DEEP)
        for child in value.values() if isinstance(value, dict) else value:
            _check_values(child, depth - 1)
    elif isinstance(value, int | float) and not abs(value) < 1e308:
        raise ValueError("a number is NaN, infinite or too large.")


@cache
def _schema(kind: str) -> Json:
    return json.loads((resources.files(__package__) / f"{kind}.schema.json").read_bytes())


def conformed(document: Document, kind: str, findings: Findings) -> Json:
    """The content with keys spelled as in the schema, and None wherever it breaks the schema."""
    schema = _schema(kind)
    holder = [_Respeller(document.name, schema, findings).respell(document.content, schema, ())]
    errors = list(jsonschema.Draft202012Validator(schema).iter_errors(holder[0]))
    for error in errors:
        place = _place(document.name, holder[0], tuple(error.path))
        findings.fault(f"{place}: {_cause(error)}")
    for error in sorted(errors, key=lambda error: -len(error.path)):
        parent: Json = holder
        way: list[str | int] = [0, *error.path]
        for key in way[:-1]:
            parent = parent[key]
        parent[way[-1]] = None
    return holder[0]


def _cause(error: jsonschema.ValidationError) -> str:
    schema: Json = error.schema
    found = json.dumps(error.instance, ensure_ascii=False)
    found = found if len(found) <= 60 else f"{found[:57]}..."
    if error.validator in ("required", "dependentRequired"):
        return f"{error.message}."
    if "title" in schema:
        return f"expected {schema['title']}, not {found}."
    return f"{error.message.replace(repr(error.instance), found)}."


def _place(name: str, root: Json, path: tuple[str | int, ...]) -> str:
    owner, value = "", root
    for key in path:
        value = value[key]
        if isinstance(value, dict) and isinstance(value.get("id"), str):
            owner = f"operation {value['id']!r}, "
    return f"{name}: {owner}{_dotted(path)}"


def _dotted(path: tuple[str | int, ...]) -> str:
    steps = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return "".join(steps).removeprefix(".") or "the top level"


@dataclass
class _Respeller:
    """Walks a value beside its schema, which tells the format's keys from the user's names."""

    name: str
    root: Json
    findings: Findings

    def respell(self, value: Json, schema: Json, path: tuple[str | int, ...]) -> Json:
        if "$ref" in schema:
            schema = self.root["$defs"][schema["$ref"].rpartition("/")[2]]
        if isinstance(value, list) and "items" in schema:
            return [self.respell(v, schema["items"], (*path, k)) for k, v in enumerate(value)]
        if isinstance(value, dict) and "properties" in schema:
            return self._fields(value, schema, path)
        if isinstance(value, dict) and (each := schema.get("additionalProperties")):
            return {key: self.respell(v, each, (*path, key)) for key, v in value.items()}
        return value

    def _fields(self, value: Json, schema: Json, path: tuple[str | int, ...]) -> Json:
        known, place = schema["properties"], f"{self.name}: {_dotted(path)}"
        spellings = {key.lower(): key for key in known}
        fields = {}
        for written, child in value.items():
            if (key := spellings.get(written.lower())) is None:
                unknown = f"{place}: unknown key {written!r}."
                # PRAD skips any unknown key. We do unless that would lose part of the network.
                holds_objects = isinstance(child, list) and any(isinstance(v, dict) for v in child)
                closed = schema.get("additionalProperties") is False
                if closed or holds_objects or nearest(written, known, cutoff=0.8):
                    self.findings.fault(unknown + suggestion(written, known))
                else:
                    self.findings.note(f"{unknown} It is skipped.")
            elif key in fields:
                self.findings.fault(f"{place}: the key {key!r} is given twice; keep one.")
            elif child is not None:  # .NET writes null for what is absent.
                fields[key] = self.respell(child, known[key], (*path, key))
        return fields
