"""Every public name is described, and the manual says what the docstrings say."""

import inspect

import llamakv
from docs.make_reference import members_of, pages, public_objects


def public_members():
    for name, item in public_objects().items():
        yield name, item
        # Another class describes the members of a blocking twin, a protocol and EngineOptions.
        is_twin = name.startswith("Blocking") or name.endswith(("Protocol", "EngineOptions"))
        if item.is_class and not is_twin:
            yield from ((f"{name}.{own}", member) for own, member in members_of(item).items())


def test_every_public_name_has_a_docstring_with_its_arguments():
    missing = []
    for name, item in public_members():
        if item.docstring is None:
            missing.append(name)
        elif item.is_function or name.endswith(("Engine", "ModelPool")):
            sections = item.docstring.parse(warnings=False)
            told = {p.name.strip("*") for s in sections if s.kind == "parameters" for p in s.value}
            taken = {parameter.name for parameter in item.parameters} - {"self", "cls"}
            missing += [f"{name}({parameter})" for parameter in sorted(taken ^ told)]
    assert missing == []


def test_every_blocking_method_has_a_docstring():
    twins = [getattr(llamakv, name) for name in llamakv.__all__ if name.startswith("Blocking")]
    members = [pair for twin in twins for pair in inspect.getmembers(twin) if pair[0][0] != "_"]
    assert len(members) > 40
    assert [name for name, member in members if not member.__doc__] == []


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text("utf-8") != text]
    assert stale == [], "Rewrite them with: python -m docs.make_reference"
