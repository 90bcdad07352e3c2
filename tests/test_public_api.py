"""Programs are written against these names and signatures, flags and routes."""

import dataclasses
import inspect
import re
from pathlib import Path

import llamakv
import llamakv.ray
import llamakv.server
import llamakv.testing
from llamakv.cli import commands, replicas

PINNED = Path(__file__).with_name("public_api.txt")
COMMANDS = ("chat", "ask", "serve", "pull", "doctor", "list", "show", "rm")
PROTOCOL = ("__aenter__", "__aiter__", "__await__", "__contains__", "__enter__", "__iter__")


def signature(function):
    """Without annotations, whose spelling depends on Python's version."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )
    return ("async " * inspect.iscoroutinefunction(function)) + re.sub(r" at 0x\w+", "", str(bare))


def members(kind):
    if hasattr(kind, "model_fields"):
        yield from (f".{name} = {field.default!r}" for name, field in kind.model_fields.items())
    elif issubclass(kind, dict):
        yield from (f"[{name!r}]" for name in kind.__annotations__)
    else:
        fields = (
            [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        )
        yield from (f".{name}" for name in fields)
        if issubclass(kind, Exception):
            yield f" is a {' and a '.join(base.__name__ for base in kind.__bases__)}"
        for name, member in inspect.getmembers(kind):
            if name not in fields and (name in PROTOCOL or not name.startswith("_")):
                if isinstance(member, property):
                    yield f".{name}"
                elif inspect.isfunction(member) or inspect.ismethod(member):
                    yield f".{name} {signature(member)}"


def described():
    for module in (llamakv, llamakv.server, llamakv.ray, llamakv.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            built = name.endswith("Engine") or name in ("ModelPool", "ReplyFormat")
            is_policy = inspect.isclass(value) and value.__module__.endswith("policies")
            yield (
                f"{path} {signature(value)}"
                if built or is_policy or inspect.isfunction(value)
                else path
            )
            if inspect.isclass(value):
                yield from (path + member for member in members(value))
    options = {*llamakv.RequestOptions.__annotations__, *llamakv.EngineConfig.model_fields}
    flags = set()
    apps = {name: commands.app[name] for name in COMMANDS}
    for name, app in (apps | {"ray": replicas.app}).items():
        for parameter in inspect.signature(app.default_command).parameters:
            flags.add(
                f"option flag {parameter}"
                if parameter in options
                else f"command {name} {parameter}"
            )
    yield from sorted(flags)
    app = llamakv.server.create_app(llamakv.Engine("publisher/model"))
    yield from (f"route {route.endpoint.methods} {route.path}" for route in app.routes[:-1])


def test_the_public_api_is_as_pinned():
    pinned, now = set(PINNED.read_text(encoding="utf-8").splitlines()), set(described())
    assert sorted(pinned - now) == [], "These have changed or gone, which would break programs."
    assert sorted(now - pinned) == [], "Pin these with: python -m tests.test_public_api"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in described()), encoding="utf-8")
