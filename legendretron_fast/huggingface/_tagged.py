"""Tensors that tell us when the model's own code reaches a certain torch function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._core.torch_state import hide_from_compiler


class Tagged(Tensor):
    def __init_subclass__(cls) -> None:
        hide_from_compiler(cls)

    def untagged(self) -> Tensor:
        return self.as_subclass(Tensor)


def substitute(tree: Any, kind: type, by: Callable[[Any], Any]) -> Any:
    """Arguments of a torch function, with `by` applied to those of type `kind`."""
    if isinstance(tree, kind):
        return by(tree)
    if type(tree) in (tuple, list):
        return type(tree)(substitute(item, kind, by) for item in tree)
    if type(tree) is dict:
        return {key: substitute(item, kind, by) for key, item in tree.items()}
    return tree


def untagged(tree: Any) -> Any:
    return substitute(tree, Tagged, lambda tensor: tensor.untagged())


def name_of(func: Any) -> str:
    """The name of a function, an operator or a property, without underscores."""
    name = getattr(func, "__name__", "")
    return (
        func.__self__.__name__ if name == "__get__" else name.removeprefix("__").removesuffix("__")
    )
