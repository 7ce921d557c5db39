"""Detecting private files: hidden or git-ignored files, which the model may not access without approval."""

import os
import subprocess
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path

lazy from pathspec import GitIgnoreSpec
lazy from pathspec.util import CheckResult

type _Matcher = Callable[[str], CheckResult[str]]

# Per rule file. An LRU cache smaller than one scan never hits, so this exceeds the file limit of `--docs`.
_MAX_CACHED_PATHS = 200_000


class PrivateFiles:
    """The private paths under `root`, as a container that supports `in`.

    An instance caches git's settings and ignore rules, which can change, so use a new instance for each
    operation. `is_root_chosen` means that the user selected `root` for its contents, so a rule that ignores
    `root` itself does not apply.
    """

    def __init__(self, root: Path, *, is_root_chosen: bool = False) -> None:
        self._root, self._is_root_chosen = root, is_root_chosen
        self._run_git, self._load_rules = cache(_run_git), cache(self._read_rules)
        self._get_rules = cache(self._list_rules)

    def __contains__(self, target: Path) -> bool:
        """Return whether `target`, which must be under the root, is private or is in a private directory."""
        parts = target.relative_to(self._root).parts
        # As in git, no rule can re-include a file whose parent directory is ignored.
        paths = (self._root.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1))
        return any(self.is_private_entry(str(path.parent), path.name, path.is_dir()) for path in paths)

    def is_private_entry(self, directory: str, name: str, is_directory: bool) -> bool:
        """Return whether the entry `name` is hidden or ignored, assuming that its `directory` is neither."""
        if name.startswith("."):
            return True
        for prefix, match_path, directory_rule_index in self._get_rules(directory):
            match = match_path(prefix + name + "/" * is_directory)
            # In pathspec, `!directory/` re-includes the directory's contents. In git, rules of lower
            # precedence still apply to them.
            if match.include or match.index not in (None, directory_rule_index):
                return bool(match.include)
        return False

    def _list_rules(self, directory: str) -> list[tuple[str, _Matcher, int | None]]:
        """Return a tuple for each ignore file that applies to `directory`, highest precedence first.

        Each tuple has the path of `directory` relative to the file's base directory, the file's matcher, and
        the index of the rule that matches `directory` itself, if any.
        """
        rule_sets = []
        for base_directory, rule_file in self._list_rule_files(Path(directory)):
            if (match_path := self._load_rules(base_directory, rule_file)) is not None:
                prefix = "".join(f"{part}/" for part in Path(directory).relative_to(base_directory).parts)
                rule_sets.append((prefix, match_path, match_path(prefix or "./").index))
        return rule_sets

    def _list_rule_files(self, directory: Path) -> Iterator[tuple[Path, Path]]:
        """Yield `(base directory, ignore file)` for `directory`, highest precedence first.

        A file's patterns are relative to its base directory. The files also apply outside a git repository.
        """
        ancestors = [directory, *directory.parents]
        repository_root = next(
            (ancestor for ancestor in ancestors if (ancestor / ".git").exists()), self._root
        )
        for ancestor in ancestors[: ancestors.index(repository_root) + 1]:
            yield ancestor, ancestor / ".gitignore"
        yield (
            repository_root,
            repository_root
            / (
                self._run_git(repository_root, "rev-parse", "--git-path", "info/exclude")
                or ".git/info/exclude"
            ),
        )
        default_excludes_file = Path(
            os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore"
        )
        yield (
            repository_root,
            repository_root
            / (
                self._run_git(repository_root, "config", "--path", "core.excludesFile")
                or default_excludes_file
            ),
        )

    def _read_rules(self, base_directory: Path, rule_file: Path) -> _Matcher | None:
        """Return the matcher for `rule_file`, or None if the file cannot be read."""
        try:
            lines = rule_file.read_text("utf-8-sig", "replace").splitlines()
        except OSError:
            return None
        if self._is_root_chosen and base_directory in self._root.parents:
            root_path = f"{self._root.relative_to(base_directory).as_posix()}/"
            lines = [line for line in lines if not GitIgnoreSpec.from_lines([line]).match_file(root_path)]
        return _compile_rules(tuple(lines))


@lru_cache(maxsize=256)
def _compile_rules(lines: tuple[str, ...]) -> _Matcher:
    """Return a memoized matcher for `lines`, because each document search matches every path again."""
    return lru_cache(maxsize=_MAX_CACHED_PATHS)(GitIgnoreSpec.from_lines(lines).check_file)


def _run_git(directory: Path, *arguments: str) -> str:
    """Run git in `directory`, and return its output, or "" if git cannot be started.

    Use this only to read settings. `git check-ignore` can execute a program that a repository configures.
    """
    try:
        result = subprocess.run(
            ["git", *arguments], cwd=directory, capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError:
        return ""
    return os.fsdecode(result.stdout).strip()
