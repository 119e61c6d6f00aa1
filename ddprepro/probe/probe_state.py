"""The one object that holds what the probe has recorded about the rank in this process."""

import copy
from typing import Any, Callable, TypeVar

T = TypeVar("T")


class ProbeState:
    """The state of a rank. Each observer keeps its part here, and a forked child starts with all parts fresh.

    Facts about objects, such as the line that created a parameter, are not kept here: a child inherits the objects.
    """

    def __init__(self) -> None:
        self._sections: list[Any] = []
        self._containers: list[Any] = []
        self._parent_values: list[Any] = []

    def section(self, section_class: Callable[[], T]) -> T:
        """Return a new instance of the class. It is reset by dropping its attributes and calling `__init__` again."""
        section = section_class()
        self._sections.append(section)
        return section

    def container(self, factory: Callable[[], T]) -> T:
        """Return a new list, set or dictionary. It is reset by emptying it."""
        container = factory()
        self._containers.append(container)
        return container

    def reset(self) -> None:
        """Reset every part. The old values stay alive, because a forked child must not free a CUDA tensor."""
        for section in self._sections:
            self._parent_values.append(vars(section))
            section.__dict__ = {}
            section.__init__()
        for container in self._containers:
            self._parent_values.append(copy.copy(container))
            container.clear()


probe_state = ProbeState()
