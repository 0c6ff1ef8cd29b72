"""The errors a user can fix. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any


class UserError(ValueError):
    """A mistake in a config, study or data file, or in a command."""

    exit_code = 2

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets an error leave a worker process whole, whatever arguments its class takes."""
        return _blank, (type(self), *self.args), self.__dict__


def _blank(kind: type[UserError], *arguments: object) -> UserError:
    return kind.__new__(kind, *arguments)


class StoreError(UserError):
    """MLflow cannot be reached or read. Unlike a mistake, this may be temporary."""

    exit_code = 1


class StoreRefusal(UserError):
    """MLflow has refused a request, as for a wrong password or a deleted run. Waiting would not help."""

    exit_code = 1


class DiskFullError(UserError):
    """A disk or quota is full. Earlier saves are intact, and the same command can resume once there is room."""

    exit_code = 1

    def __init__(self, place: object, problem: str) -> None:
        super().__init__(
            f"cannot write to {place}: {problem}. What was saved before is intact; free some space and resume from it"
        )


class SettingError(UserError):
    """A mistake in one setting, whose dotted key lets callers name the file that set it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key
        self.problem = problem


class ChangeASetting(UserError):
    """A problem in a file that a setting can avoid. A command with a flag for that setting names the flag instead."""

    def __init__(self, problem: str, key: str, remedy: str) -> None:
        """`remedy` has `{}` where the setting's name goes."""
        self.problem, self.key, self.remedy = problem, key, remedy
        super().__init__(self.naming(key))

    def naming(self, setting: str) -> str:
        return f"{self.problem}; {self.remedy.format(setting)}"


def unreadable(name: object, error: OSError) -> UserError:
    return UserError(f"{name}: cannot be read: {error.strerror}")


def nearest(name: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Returns a sentence that suggests the known name closest to a mistyped one.

    If none is close, the sentence is `otherwise`, or by default a list of them all.
    """
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else otherwise or f"Choose from: {', '.join(known)}."
