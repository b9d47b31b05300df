"""The matrix file's JSON Schema for editors, generated from the models that validate the file."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from repromatrix.matrix.schema import Every, MatrixSpec

# We read every scalar as text, but an editor reads 3.11 as a number.
_SCALAR = {"type": ["string", "number", "boolean"]}
_HELP = {
    "untrusted": "Run and build only in a container, unless --backend local is given.",
    "stacks": "The software to try. Every combination of the listed values is run.",
    "targets": "Hardware. Default: the CPU, and each GPU model of the host.",
    "cases": "The reproducers.",
    "python": "3.6 or newer. 3.13t is the free-threaded build.",
    "cuda": "Picks the framework's build: none, or a major.minor.",
    "as_of": "For unpinned packages, use only releases made by this day.",
    "packages": "Name to a version, a specifier, any, a path, a git+ URL, or {every, in}.",
    "conda": "Packages from conda-forge.",
    "requirements": "A pip requirements file, or a conda environment.yml.",
    "resolution": "Which versions to take: highest, lowest-direct or lowest.",
    "prereleases": "Whether pre-releases may be installed.",
    "groups": "Dependency groups (PEP 735) of the stack's local project.",
    "override": "Packages whose pin overrides what other packages require.",
    "without": "Packages to leave out, even if other packages require them.",
    "interpreter": "An existing Python, used as it is.",
    "image": "An existing container image, used as it is.",
    "include": "More variants: the first one, with these keys changed.",
    "gpu": "A model, a capability such as sm_75, or any.",
    "driver": "A branch, a version or a specifier.",
    "runner": "CI runner labels.",
    "records": "Names or globs that the case must record.",
    "outputs": "What to compare: stdout, stderr, paths and globs. By default, printed numbers.",
    "ignore": "Regular expressions. A printed line that matches one is not compared.",
    "seed": "For hashing, random, NumPy and torch, where the script sets none. Or none.",
    "up_to": "The results that may diverge, each with its largest relative error.",
    "timeout": "As in 30s or 5m.",
    "gpu_memory": "Free memory to leave on each GPU, to stand in for a smaller card.",
    "reference": "The cell to compare with, by the keys that differ.",
    "tolerance": "The largest relative L2 error: one number, or one for each record.",
    "expect": "Known outcomes. The first match wins.",
    "pass_env": "Environment variables to pass from your shell to the case.",
    "mounts": "Host folders; read-only unless they end in :rw.",
}


class _AsTyped(GenerateJsonSchema):
    """Describes values as people type them, where one value may stand for a list of one."""

    def str_schema(self, schema: Any) -> dict[str, Any]:
        return dict(_SCALAR)

    int_schema = float_schema = bool_schema = str_schema

    def list_schema(self, schema: Any) -> dict[str, Any]:
        many = super().list_schema(schema)
        return {"anyOf": [many["items"], many]}

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def render() -> str:
    schema = MatrixSpec.model_json_schema(schema_generator=_AsTyped)
    sections = schema["$defs"]
    sections["Every"] = Every.model_json_schema(schema_generator=_AsTyped)
    del sections["Param"], sections["JsonValue"]
    sections["CaseSpec"]["properties"]["params"]["additionalProperties"] = True
    sections["TargetSpec"]["type"] = sections["StackSpec"]["type"] = ["object", "null"]
    wanted = {"anyOf": [_SCALAR, {"$ref": "#/$defs/Every"}]}
    for section in (schema, *sections.values()):
        for key, field in section["properties"].items():
            if key in ("packages", "conda"):
                field["additionalProperties"] = {
                    "anyOf": [wanted, {"type": "array", "items": wanted}]
                }
            if key in _HELP and not (key in ("stacks", "targets") and section is not schema):
                field["description"] = _HELP[key]
    header = {"$schema": _AsTyped.schema_dialect, "title": "A repromatrix matrix file"}
    return json.dumps(header | schema | header, indent=1) + "\n"
