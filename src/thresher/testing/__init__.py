"""Run an app in a test: in memory, on a virtual clock, with the real engine."""

from thresher.testing.harness import Call, Harness
from thresher.testing.sandbox import Sandbox

__all__ = ["Call", "Harness", "Sandbox"]
