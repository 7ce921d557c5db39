"""Loading the graph that the user names, and reloading it when its files change.

Loading executes code, so a graph reference never comes from stored data.
"""

import ast
import asyncio
import importlib
import importlib.util
import inspect
import linecache
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel

from chatagent.core.time_travel import Graph
from chatagent.debugger.graph_errors import is_user_file, wrap_load_error
from chatagent.debugger.project import PROJECT_FILE_NAME, read_project
from chatagent.errors import ChatError, UsageError
from chatagent.system.event_loop import Job


class GraphLoader:
    """Loads a user graph, and watches its source files for changes.

    `source` is a `StateGraph`, a compiled graph, an entrypoint or a factory function. It may also be a
    reference to one: "FILE.py:NAME", "MODULE:NAME", or the name of a graph in ./langgraph.json.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._label = source if isinstance(source, str) else "The graph"
        self._preloaded_module_names = set(sys.modules)
        self._file_signatures: dict[Path, object] = {}  # as of the last load
        self._project_variable_names: set[str] = set()  # the environment variables set by the project
        self._factory_resources = ExitStack()  # the context manager that a factory returned
        self._scanned_module_count, self._has_attempted_load = 0, False

    def load_graph(self, configurable: Mapping[str, Any]) -> tuple[Graph, str]:
        """Load the graph, importing the user's modules again, and return it with its identity.

        The identity is "FILE:NAME" for a reference, or else the graph's name and nodes. A factory receives
        `configurable` in its config.

        Raises:
            ChatError: The graph cannot be loaded. The previous modules and factory resources stay in use.
        """
        previous_modules, self._has_attempted_load = self._unload_modules(), True
        self._file_signatures = {path: _read_file_signature(path) for path in self._file_signatures}
        try:
            with ExitStack() as resources:
                graph, identity = (
                    self._import_graph() if isinstance(self._source, str) else (self._source, "")
                )
                graph = self._compile_graph(graph, configurable, resources)
                self._factory_resources.close()
                self._factory_resources = resources.pop_all()
        except (Exception, SystemExit) as error:
            self._watch_modules()
            if isinstance(error, SyntaxError) and error.filename:  # the file is not in `sys.modules`
                self._watch_file(Path(error.filename))
            self._unload_modules()
            sys.modules.update(previous_modules)
            if isinstance(error, ChatError):
                raise
            raise wrap_load_error(self._label, error) from error
        self._watch_modules()
        nodes = sorted(name for name in graph.nodes if name != START)
        return graph, identity or f"{graph.name}({', '.join(nodes)})"

    def has_changed(self) -> bool:
        """Return whether a watched file has changed since the last load, or no load has been attempted."""
        if not self._has_attempted_load:
            return True
        if len(sys.modules) != self._scanned_module_count:  # a node may import modules while it runs
            self._watch_modules()
        return any(
            _read_file_signature(path) != signature for path, signature in self._file_signatures.items()
        )

    def close(self) -> None:
        """Exit the context manager that the graph's factory returned, if it returned one."""
        self._factory_resources.close()

    def _compile_graph(self, graph: Any, configurable: Mapping[str, Any], resources: ExitStack) -> Graph:
        if callable(graph) and not isinstance(graph, StateGraph | Pregel):
            graph = _call_factory(graph, configurable, resources)
        if isinstance(graph, StateGraph):
            graph = graph.compile()
        if not isinstance(graph, Pregel):
            hint = "Name a StateGraph, a compiled one, an entrypoint or a factory."
            raise ChatError(f"{self._label} is a {type(graph).__name__}.", hint)
        return graph

    def _import_graph(self) -> tuple[Any, str]:
        """Import the object that the reference names, and return it with its identity."""
        reference = self._source if ":" in self._source else self._activate_project()
        module_reference, _, name = reference.rpartition(":")
        if not module_reference or not name.isidentifier():
            raise UsageError(f"The graph reference {reference} names no object.", _GRAPH_REFERENCE_HINT)
        importlib.invalidate_caches()
        _prepend_import_path(Path.cwd())
        if module_reference.endswith(".py"):
            self._watch_file(path := Path(module_reference).expanduser().resolve())
            module = _import_file(path)
        else:
            module = importlib.import_module(module_reference)
        if not hasattr(module, name):
            raise ChatError(f"{module_reference} has no `{name}`.", "Check the name after the colon.")
        return getattr(module, name), f"{Path(module.__file__ or module_reference).resolve()}:{name}"

    def _activate_project(self) -> str:
        """Apply the environment and import paths of ./langgraph.json, and return the graph's reference there.

        An environment variable that was set outside the project keeps its value.
        """
        project = read_project()
        if self._source not in project.graphs:
            available_graphs = f"./{PROJECT_FILE_NAME} has {', '.join(project.graphs)}. " * bool(
                project.graphs
            )
            raise UsageError(
                f"The graph reference {self._source} names no object.",
                available_graphs + _GRAPH_REFERENCE_HINT,
            )
        for path in project.config_files:
            self._watch_file(path)
        self._project_variable_names |= project.environment.keys() - os.environ.keys()
        os.environ.update(
            {
                name: value
                for name, value in project.environment.items()
                if name in self._project_variable_names
            }
        )
        for directory in project.import_paths:
            _prepend_import_path(directory)
        return project.graphs[self._source]

    def _find_user_modules(self) -> dict[str, Path]:
        """Map the name of each user module that was imported for this graph to its source file."""
        if not isinstance(self._source, str):
            return {}
        files = {
            name: _get_source_file(module)
            for name, module in sys.modules.copy().items()
            if name not in self._preloaded_module_names
        }
        return {name: Path(file) for name, file in files.items() if file and is_user_file(file)}

    def _watch_file(self, path: Path) -> None:
        self._file_signatures.setdefault(path, _read_file_signature(path))

    def _watch_modules(self) -> None:
        self._scanned_module_count = len(sys.modules)
        for path in self._find_user_modules().values():
            self._watch_file(path)

    def _unload_modules(self) -> dict[str, ModuleType]:
        """Remove the user's modules from `sys.modules` and return them. Delete changed files' bytecode."""
        for path, signature in self._file_signatures.items():
            # Python's bytecode cache misses a change that keeps the file's size and is within the same
            # second.
            if path.suffix == ".py" and _read_file_signature(path) != signature:
                with suppress(OSError):
                    Path(importlib.util.cache_from_source(str(path))).unlink()
        linecache.checkcache()
        return {name: sys.modules.pop(name) for name in self._find_user_modules()}


_GRAPH_REFERENCE_HINT = f"Write file.py:graph, package.module:graph, or a name in ./{PROJECT_FILE_NAME}."


def _get_source_file(module: object) -> str | None:
    """Return the .py file of `module`, avoiding attribute access, which may trigger a lazy import."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) and file.endswith(".py") else None


def _read_file_signature(path: Path) -> object:
    """Return the modification time and size of `path`, or None if it cannot be accessed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _prepend_import_path(directory: Path) -> None:
    sys.path[:] = [str(directory), *(entry for entry in sys.path if entry != str(directory))]


def _import_file(path: Path) -> ModuleType:
    """Import the Python file `path`, as a member of its package if it has relative imports."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ChatError(f"{path} is not a file.", "Check `graph=`.")
    imports = (
        node for node in ast.walk(ast.parse(path.read_bytes(), path)) if isinstance(node, ast.ImportFrom)
    )
    relative_import_depth = max((node.level for node in imports), default=0)
    import_root = next(
        directory
        for directory in path.parents[relative_import_depth:]
        if not (directory / "__init__.py").exists()
    )
    _prepend_import_path(import_root)
    if relative_import_depth:  # relative imports require the file's package
        return importlib.import_module(".".join(path.with_suffix("").relative_to(import_root).parts))
    _prepend_import_path(path.parent)
    # Register the module under the file's name, by which checkpoints refer to its classes.
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call_factory(factory: Any, configurable: Mapping[str, Any], resources: ExitStack) -> Any:
    """Call `factory` as LangGraph's server does, and return the graph or builder that it creates.

    The factory receives a config if it requires one. A coroutine is awaited, and a context manager is entered
    and stays open until `resources` closes.
    """
    required_parameters = [
        parameter
        for parameter in inspect.signature(factory).parameters.values()
        if parameter.default is parameter.empty
    ]
    takes_config = [parameter.name for parameter in required_parameters] == ["config"]
    result = factory({"configurable": dict(configurable)}) if takes_config else factory()
    if isinstance(result, AbstractAsyncContextManager):
        return _enter_in_dedicated_task(result, resources)
    if isinstance(result, AbstractContextManager):
        return resources.enter_context(result)
    return Job(result).result() if inspect.iscoroutine(result) else result


def _enter_in_dedicated_task(manager: AbstractAsyncContextManager[Any], resources: ExitStack) -> Any:
    """Enter `manager` in an asyncio task that lasts until `resources` closes, and return its value.

    An MCP session must be exited by the task that entered it.
    """
    entered: Future[Any] = Future()
    released: Future[None] = Future()

    async def hold_context() -> None:
        try:
            async with manager as graph:
                entered.set_result(graph)
                await asyncio.wrap_future(released)
        except Exception as error:
            if not entered.done():
                entered.set_exception(error)

    resources.callback(Job(hold_context()).result)
    resources.callback(released.set_result, None)
    return entered.result()
