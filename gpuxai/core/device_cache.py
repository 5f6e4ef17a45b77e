"""Copies of a masker's data on the model's device."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class DeviceCache(Generic[T]):
    """Keeps what was made for each key, such as a device and dtype, so that many inputs share one upload."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._copies:
            self._copies[key] = make()
        return self._copies[key]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """It pickles as empty, since a worker process cannot touch the GPU."""
        return DeviceCache, ()
