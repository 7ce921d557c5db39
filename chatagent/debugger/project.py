"""Reading a project's `langgraph.json`: its named graphs, import paths and environment variables."""

import json
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

lazy from dotenv import dotenv_values

from chatagent.errors import ChatError
from chatagent.system.file_content import read_file_text

PROJECT_FILE_NAME = "langgraph.json"


class Project(NamedTuple):
    """The contents of a `langgraph.json` file.

    Attributes:
        graphs: Each graph's reference, as `file.py:name` or `module:name`, by graph name.
        import_paths: The directories to prepend to `sys.path` in turn, so that the last takes precedence.
        environment: The variables from `env`, which is a mapping or the path of an env file.
        config_files: The paths of `langgraph.json` and of its env file, if it names one.
    """

    graphs: dict[str, str]
    import_paths: list[Path]
    environment: dict[str, str]
    config_files: list[Path]

    def find_graph_name(self, identity: str) -> str | None:
        """Return the name of the graph with the stored `identity`, or None if there is no such graph."""
        return next(
            (name for name, reference in self.graphs.items() if _to_graph_identity(reference) == identity),
            None,
        )


def read_project() -> Project:
    """Read `langgraph.json` from the working directory. Return an empty project if the file does not exist.

    Raises:
        ChatError: The file is not valid JSON, or has the wrong structure.
    """
    path = Path(PROJECT_FILE_NAME).resolve()
    if not path.exists():
        return Project({}, [], {}, [])
    try:
        return _parse_project(path, json.loads(read_file_text(path)))
    except ValueError as error:
        raise ChatError(f"{path} is not valid JSON: {error}.") from None
    except AttributeError, KeyError, TypeError:
        hint = """It needs {"graphs": {"NAME": "./file.py:graph"}}, and may have `dependencies` and `env`."""
        raise ChatError(f"{path} is not a valid LangGraph configuration.", hint) from None


def _parse_project(path: Path, document: dict[str, Any]) -> Project:
    """Build a `Project` from `document`, the decoded JSON of the file at `path`."""
    graphs = {
        name: str(entry["path"] if isinstance(entry, dict) else entry)
        for name, entry in document["graphs"].items()
    }
    local_dependencies = [
        (path.parent / dependency).resolve()
        for dependency in document.get("dependencies", ())
        if dependency.startswith(".")
    ]
    # LangGraph installs a directory that is itself a package under the directory's name.
    import_paths = [
        directory.parent for directory in local_dependencies if (directory / "__init__.py").exists()
    ]
    import_paths += [
        candidate
        for directory in local_dependencies
        for candidate in (directory, directory / "src")
        if candidate.is_dir()
    ]
    variables, config_files = document.get("env") or {}, [path]
    if isinstance(variables, str):
        config_files.append(path.parent / variables)
        variables = _read_env_file(config_files[-1])
    environment = {name: str(value) for name, value in variables.items() if value is not None}
    return Project(graphs, import_paths, environment, config_files)


def _read_env_file(path: Path) -> dict[str, str | None]:
    # A missing file is not an error: a fresh clone has no env file, and its graph may not need one.
    return dotenv_values(stream=StringIO(read_file_text(path))) if path.exists() else {}


def _to_graph_identity(reference: str) -> str:
    """Return the `file.py:name` reference with an absolute path, which is the form that threads store."""
    file_path, _, name = reference.rpartition(":")
    return f"{Path(file_path).resolve()}:{name}"
