"""Test an app with scripted answers. It needs no model, and does not load llama.cpp."""

from llamakv.testing.engine import FakeConversation, FakeEngine
from llamakv.testing.script import Call, Delay, FakeRequest, Value

__all__ = ["Call", "Delay", "FakeConversation", "FakeEngine", "FakeRequest", "Value"]
