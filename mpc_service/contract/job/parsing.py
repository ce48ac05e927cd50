"""Reads YAML or JSON into validated sections, with errors that name the key and the fix."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml.error import YAMLError

from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.fields import Section
from mpc_service.contract.job.yaml_loading import load_yaml, too_deep

Written = TypeVar("Written", bound=Section)

_TYPES = {"number", "category", "array", "embedded", "prompt", "binary", "survival", "text", "chat"}
_MAX_FAULTS = 20


def read_section_file(path: Path, kind: type[Written]) -> Written:
    """Read a section, such as a job, from a YAML or JSON file. The file's suffix decides the format."""
    return validated(kind, read_document(path, kind.__name__.lower()))


def read_document(path: Path, noun: str) -> object:
    """Read the plain data of a YAML or JSON file. `noun` says what the file is, should it be unreadable."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.JOB_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {noun} {path}: {error.strerror}. Check its path.") from None
    return load_document(content, is_json=path.suffix.lower() == ".json", max_written=limits.JOB_VALUES)


def parse(kind: type[Written], content: bytes, is_json: bool, max_written: int = limits.BODY_VALUES) -> Written:
    """Parse and validate untrusted YAML or JSON."""
    return validated(kind, load_document(content, is_json, max_written))


def load_document(content: bytes, is_json: bool, max_written: int = limits.BODY_VALUES) -> object:
    """Parse untrusted YAML or JSON into plain data, within the limits on its length and depth.

    `max_written` bounds the keys and values that are written out in YAML, which is far slower to parse than JSON.
    """
    if len(content) > limits.JOB_BYTES:
        raise JobError(("job", f"it is longer than the limit of {limits.JOB_BYTES:,} bytes; shorten it"))
    try:
        if is_json:
            document = json.loads(content, object_pairs_hook=refuse_repeated_keys)
        else:
            document = load_yaml(content, max_written)
    except RecursionError:
        raise too_deep() from None
    except (YAMLError, ValueError, TypeError) as error:
        raise JobError(("job", f"it is not valid {'JSON' if is_json else 'YAML'}: {_syntax_fault(error)}")) from None
    _check_depth(document)
    return document


def _check_depth(document: object) -> None:
    """Walk the document breadth first, so that deep nesting cannot exhaust the stack."""
    level = [document]
    for _ in range(limits.JOB_DEPTH):
        children: list[object] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list):
                children.extend(item)
        level = children
    if any(isinstance(item, dict | list) for item in level):
        raise too_deep()


def validated(kind: type[Written], document: object) -> Written:
    """Build a section from plain data, or raise a JobError that names each faulty key."""
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise explain(error) from None


def explain(error: ValidationError) -> JobError:
    """Turn pydantic's error into a JobError whose messages use the job's own keys."""
    return JobError(*(_explain(fault) for fault in error.errors()[:_MAX_FAULTS]))


def near(name: str, names: Iterable[str]) -> str:
    """Suggest the closest of `names` as the end of a message. The suggestion is empty if none is close."""
    names = list(names)
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
    # A short name with two letters swapped has too little in common with the right one to be found so.
    close += [other for other in names if sorted(other) == sorted(name)]
    return f" (did you mean {close[0]!r}?)" if close else ""


def refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from its pairs, and refuse a repeated key where `json` would keep the last."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _syntax_fault(error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None)
    return f"line {mark.line + 1}: {problem}" if mark else str(error)


def _key_path(fault: ErrorDetails) -> list[str]:
    """Return the keys that lead to a fault, without the tags that pydantic inserts for the members of a union."""
    path = [str(part) for part in fault["loc"]]
    if path[:2] == ["data", "features"] and len(path) > 3 and path[3] in _TYPES:
        del path[3]
    elif path[:2] == ["model", "examples"]:
        del path[2:3]
    elif path[:2] == ["data", "label"] and len(path) > 2 and path[2] in _TYPES:
        del path[2]
    elif path[:2] in (["data", "holdout"], ["data", "weights"]):
        del path[2:3]
    elif path[:2] == ["data", "where"]:
        del path[3:4]
    return path


def _explain(fault: ErrorDetails) -> tuple[str, str]:
    path = _key_path(fault)
    context = fault.get("ctx", {})
    match fault["type"]:
        case "extra_forbidden":
            fields = (item for section in Section.__subclasses__() for item in section.model_fields.items())
            keys = {field.alias or key for key, field in fields} - {path[-1]}
            message = f"this version has no such key here; remove it{near(path[-1], keys)}"
        case "missing":
            message = "this is required; add it"
        case "union_tag_not_found" | "union_tag_invalid":
            path.append("type")
            if path[1] == "label":
                message = "set it to binary, category, number, survival, text or chat"
            else:
                message = "set it to number, category, array, text or image"
        case "model_type" | "model_attributes_type" | "dict_type":
            message = "write this as keys with values, like {key: value}"
        case "string_pattern_mismatch" if path[-1] != "digest":
            message = "use up to 63 letters, digits, dots, dashes and underscores, starting with a letter or digit"
        case "value_error":
            message = str(context["error"])
        case _:
            message = fault["msg"].replace("Input should", "it should").replace(" after validation", "")
    return ".".join(path) or "job", message
