"""Decorators about versions: of a dependency, and of the package that a function is in."""

import enum
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from packaging.version import Version

from hetra._checks import require_callable, wrong_type
from hetra.decorators._tensors import as_contiguous, is_compiling

P = ParamSpec("P")
R = TypeVar("R")


def _check_installed(requirement: str, hint: str | None) -> None:
    from importlib import metadata

    from packaging.requirements import Requirement

    wanted = Requirement(requirement)
    if wanted.marker is not None and not wanted.marker.evaluate():
        return
    try:
        found = metadata.version(wanted.name)
    except metadata.PackageNotFoundError:
        problem = "it is not installed"
    else:
        if wanted.specifier.contains(found, prereleases=True):
            return
        problem = f"{found} is installed"
    advice = f". {hint}" if hint else ""
    raise ImportError(f"{requirement} is required, but {problem}{advice}", name=wanted.name)


def require_version(
    version: str, hint: str | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Raises ImportError at a call unless the requirement, such as "numpy>=1.26", is met.

    Tensor arguments after the first are made contiguous.
    """
    if not isinstance(version, str):
        raise wrong_type("version", "a string", version)

    def decorator(fn: Callable[..., R]) -> Callable[..., R]:
        require_callable(fn)
        is_met = False  # looking costs a millisecond, so only a failure is looked at again

        @functools.wraps(fn)
        def wrapper(*args: Any, **kwargs: Any) -> R:
            nonlocal is_met
            if not is_met:
                _check_installed(version, hint)
                is_met = True
            keywords = {name: as_contiguous(value) for name, value in kwargs.items()}
            return fn(*args[:1], *map(as_contiguous, args[1:]), **keywords)

        return wrapper

    return decorator


class Action(enum.Enum):
    """What the use of a deprecated keyword leads to."""

    NONE = "none"
    NOTIFY = "notify"
    NOTIFY_ALWAYS = "notify_always"
    RAISE = "raise"


def _package_version(fn: object) -> Version:
    """A function outside any package counts as coming before every version."""
    package = (getattr(fn, "__module__", None) or "").partition(".")[0]
    found = getattr(sys.modules.get(package), "__version__", None)
    if found is None:
        from importlib import metadata

        distributions = metadata.packages_distributions().get(package)
        found = metadata.version(distributions[0]) if distributions else "0.dev0"
    return Version(str(found))


def _name_of(fn: object, args: tuple[object, ...]) -> str:
    """For a method, Class.method with the class that it was called on."""
    name = getattr(fn, "__name__", repr(fn))
    code = getattr(fn, "__code__", None)
    first = code.co_varnames[0] if args and code and code.co_argcount else None
    if first == "self":
        return f"{type(args[0]).__name__}.{name}"
    if first == "cls" and isinstance(args[0], type):
        return f"{args[0].__name__}.{name}"
    return str(getattr(fn, "__qualname__", name)).rpartition("<locals>.")[2]


def _caller_level() -> int:
    """The stacklevel, from a wrapper, of the first frame that is not one of these decorators'."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level


def deprecate_kwarg(
    old_name: str,
    version: str,
    new_name: str | None = None,
    warn_if_greater_or_equal_version: bool = False,
    raise_if_greater_or_equal_version: bool = False,
    raise_if_both_names: bool = False,
    additional_message: str | None = None,
    *,
    current_version: str | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Renames a keyword that goes in `version`, or passes it on, with a FutureWarning.

    From `version` on it is silent, unless one of the flags says to warn or to raise ValueError.
    With both names the new one wins and it always warns, or raises if asked to. `current_version`
    is by default that of the decorated function's own package. Under torch.compile, where a warning
    would break the graph, there is none.
    """
    removal = Version(version)
    given = None if current_version is None else Version(current_version)
    may_raise = raise_if_greater_or_equal_version or raise_if_both_names

    def decide(has_both: bool, is_due: bool) -> Action:
        if (is_due and raise_if_greater_or_equal_version) or (has_both and raise_if_both_names):
            return Action.RAISE
        if has_both:
            return Action.NOTIFY_ALWAYS
        return Action.NONE if is_due and not warn_if_greater_or_equal_version else Action.NOTIFY

    def explain(function: str, has_both: bool, is_due: bool) -> str:
        fate = "removed starting from" if is_due else "will be removed in"
        text = f"`{old_name}` is deprecated and {fate} version {version} for `{function}`."
        if has_both:
            text = f"Both `{old_name}` and `{new_name}` are set; only `{new_name}` counts. {text}"
        elif new_name is not None:
            text += f" Use `{new_name}` instead."
        return f"{text} {additional_message}" if additional_message else text

    def decorator(fn: Callable[P, R]) -> Callable[P, R]:
        require_callable(fn)
        # Looked up at the first use: a package may set its version after it imports its modules.
        current = given

        @functools.wraps(fn)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            nonlocal current
            if old_name in kwargs and (may_raise or not is_compiling()):
                current = current or _package_version(fn)
                has_both, is_due = new_name in kwargs, current >= removal
                action = decide(has_both, is_due)
                message = explain(_name_of(inspect.unwrap(fn), args), has_both, is_due)
                if action is Action.RAISE:
                    raise ValueError(message)
                if action is not Action.NONE and not is_compiling():
                    warnings.warn(message, FutureWarning, stacklevel=_caller_level())
            if old_name in kwargs and new_name is not None:
                kwargs.setdefault(new_name, kwargs.pop(old_name))
            return fn(*args, **kwargs)

        return wrapper

    return decorator
