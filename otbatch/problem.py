"""The names under which pickles of format 1 refer to ``core.problem``."""

from .core.problem import Problem, Result, Settings

__all__ = ["Problem", "Result", "Settings"]
