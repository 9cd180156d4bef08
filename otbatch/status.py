"""The names under which pickles of format 1 refer to ``core.status``."""

from .core.status import OTError, OTWarning, Status

__all__ = ["OTError", "OTWarning", "Status"]
