"""A check of the contract that every optimizer keeps, ours or yours."""

from ._contract import check_optimizer

__all__ = ["check_optimizer"]
