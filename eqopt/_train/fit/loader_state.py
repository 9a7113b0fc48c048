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
class _DataLoader(Protocol):
    generator: Any
    num_workers: int


class LoaderState:
    """Gets and sets the state of a feed's loader, or of this epoch's iterator."""

    def __init__(self, feed: Feed, source: _HasStateDict | _HasState):
        self._feed, self._source = feed, source
        self._is_torch = isinstance(source, _HasStateDict)
        self._generator, self._workers = None, None
        if isinstance(source, _DataLoader):
            self._generator, self._workers = source.generator, source.num_workers

    @staticmethod
    def of(feed: Feed) -> "LoaderState | None":
        # The loader first: PyTorch's must get its state before it makes an iterator.
        kinds = _HasStateDict, _HasState
        source = feed.batches if isinstance(feed.batches, kinds) else feed.iterator
        return LoaderState(feed, source) if isinstance(source, kinds) else None

    def get(self) -> dict[str, Any]:
        source: Any = self._source
        return {
            "own": source.state_dict() if self._is_torch else source.get_state(),
            "generator": self._generator and self._generator.get_state(),
            "workers": self._workers,
        }

    def set(self, state: dict[str, Any]) -> bool:
        """Say whether the loader could take `state`."""
        source: Any = self._source
        if state["own"] is None or state["workers"] != self._workers:
            return False
        try:
            (source.load_state_dict if self._is_torch else source.set_state)(
                state["own"]
            )
        except (ValueError, KeyError):  # as Grain says that its source is another
            return False
        if self._generator is not None and state["generator"] is not None:
            # torchdata leaves it as before the iterator drew a seed from it, and would
            # shuffle the later epochs otherwise than an unbroken run does.
            _ = self._feed.iterator
            self._generator.set_state(state["generator"])
        return True
