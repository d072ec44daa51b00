"""Refusing an argument of the wrong type, in the words that the extension uses."""


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def require_callable(fn: object, name: str = "fn") -> None:
    if not callable(fn):
        raise wrong_type(name, "callable", fn)


def to_integer(value: object, name: str) -> int:
    if not hasattr(value, "__index__"):
        raise wrong_type(name, "an integer", value)
    return int(value.__index__())


def is_normal_exit(error: BaseException | None) -> bool:
    """Whether a `with` block that ends with this exception, if any, has done what it meant to."""
    return error is None or isinstance(error, SystemExit | GeneratorExit)
