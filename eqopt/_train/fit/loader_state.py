"""The state of a loader that has one: torchdata's, Grain's, or any in their style."""

from typing import Any, Protocol, runtime_checkable

from .feed import Feed


@runtime_checkable
class _HasStateDict(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@runtime_checkable
class _HasState(Protocol):
    def get_state(self) -> Any: ...
    def set_state(self, state: Any, /) -> Any: ...


@runtime_checkable
class _Seeded(Protocol):
    generator: Any


class LoaderState:
    """Gets and sets the state of a feed's loader, or of this epoch's iterator."""

    def __init__(self, feed: Feed, source: _HasStateDict | _HasState):
        self._feed, self._source = feed, source
        self._is_torch = isinstance(source, _HasStateDict)
        # torchdata restores this to before its iterator drew a seed from it, and would
        # then shuffle the later epochs otherwise than an unbroken run does.
        generator = source.generator if isinstance(source, _Seeded) else None
        self._generator = generator if isinstance(generator, _HasState) else None

    @staticmethod
    def of(feed: Feed) -> "LoaderState | None":
        # The loader first: PyTorch's must get its state before it makes an iterator.
        kinds = _HasStateDict, _HasState
        source = feed.batches if isinstance(feed.batches, kinds) else feed.iterator
        return LoaderState(feed, source) if isinstance(source, kinds) else None

    def get(self) -> tuple[Any, Any]:
        source: Any = self._source
        own = source.state_dict() if self._is_torch else source.get_state()
        return own, self._generator and self._generator.get_state()

    def set(self, state: tuple[Any, Any]) -> None:
        source: Any = self._source
        (source.load_state_dict if self._is_torch else source.set_state)(state[0])
        if self._generator is not None and state[1] is not None:
            _ = self._feed.iterator
            self._generator.set_state(state[1])
