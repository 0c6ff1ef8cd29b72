"""The one YAML reader, for configs, studies and values on the command line.

It takes scalars as YAML 1.2 does (`1e-3` is a number, `no` is text, `010` is ten) and refuses duplicate keys.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from lit_tidegsa.errors import UserError

MAX_BYTES = 1_000_000
MAX_NODES = 200_000


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}


_DIGITS = r"[0-9][0-9_]*"
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?({_DIGITS}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def read_yaml(path: Path) -> Any:
    """The data in a file, which may be UTF-8 or UTF-16. An empty file is an empty block."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path}: a config or study file may hold at most {MAX_BYTES:,} bytes")
    data = parse_yaml(content, str(path))
    return {} if data is None else data


def parse_yaml(content: str | bytes, origin: str) -> Any:
    """The data in `content`. Errors start with `origin`."""
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, origin)
        return loader.construct_document(root)
    except yaml.reader.ReaderError as error:
        raise UserError(f"{origin}: position {error.position} is not UTF-8 text; save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except RecursionError:
        raise UserError(f"{origin}: is nested too deeply") from None


def dump_yaml(data: Any) -> str:
    """YAML that `parse_yaml` reads back unchanged."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text that either this reader or a YAML 1.1 reader would take for something else."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = (
        yaml.SafeDumper.yaml_implicit_resolvers | _Loader.yaml_implicit_resolvers
    )


def _check_nodes(root: yaml.Node, origin: str) -> None:
    pending = [root]
    visited = 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{origin}, line {line}: a key must be plain text")
                if key.value in lines:
                    raise UserError(
                        f"{origin}, line {line}: duplicate key {key.value}, first on line {lines[key.value]}; "
                        "merge the two"
                    )
                lines[key.value] = line
                if key.value != "<<":
                    key.tag = "tag:yaml.org,2002:str"  # An arm called `null` or `1e-3` keeps its spelling.
                pending.append(value)
        visited += 1
        if visited + len(pending) > MAX_NODES:
            raise UserError(f"{origin}: its aliases expand to more than {MAX_NODES:,} values")
