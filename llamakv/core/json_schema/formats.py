"""The values of `format` that a grammar holds a string to. Any other is a note to the reader."""

BUILT_IN = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
"""Those that llguidance knows."""

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?"
_ZONE = "([Zz]|[+-][0-9]{2}:[0-9]{2})"
_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"


def _amounts(units: str) -> str:
    """Of one or more of these, in order. The last may have a fraction."""
    ways = (rf"{_whole(units[:n])}[0-9]+(\.[0-9]+)?{unit}" for n, unit in enumerate(units))
    return f"({'|'.join(ways)})"


def _whole(units: str) -> str:
    return "".join(f"([0-9]+{unit})?" for unit in units)


REGEXES = {
    "duration": f"-?P({_amounts('YMWD')}|{_whole('YMWD')}T{_amounts('HMS')})",
    "date": _DATE,
    "time": f"{_TIME}{_ZONE}",
    "date-time": f"{_DATE}[Tt]{_TIME}{_ZONE}",
    "time-local": _TIME,
    "date-time-local": f"{_DATE}[Tt]{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    "email": r"[!#-'*+\--9=?A-Z^-~]{1,64}@[A-Za-z0-9.:\[\]-]{1,253}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}
"""For the others, and for strings outside JSON, where llguidance's own are out of reach."""

AS_PATTERNS = {"duration", *REGEXES.keys() - BUILT_IN}
"""Read as a `pattern`, if there is none. llguidance's duration would make PT1H30S PT1H30M."""
