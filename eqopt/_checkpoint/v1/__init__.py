"""Reading format version 1, by converting what differs and then reading as usual."""

from ..._typing import PyTree
from .. import reading
from ..added import SINCE_VERSION_2, missing_fields, with_fields, without_fields
from ..rereading import reread
from .compressed import as_compressed, widened
from .fields import IN_VERSION_2
from .layouts import convert, may_move

VERSION = "1"


def read(saved: reading.Saved, like: PyTree) -> PyTree:
    missing = missing_fields(saved.header, like, IN_VERSION_2)
    missing |= missing_fields(saved.header, like, SINCE_VERSION_2)
    saved = reread(saved, like, missing, may_move, convert)
    like = reading.as_saved({"groups": {}} | saved.header, like)
    stored = old = without_fields(like, missing)
    if "groups" not in saved.header:
        saved, stored = as_compressed(saved, old)
    found = widened(reading.read(saved, stored), stored, old)
    return with_fields(found, like, missing)
