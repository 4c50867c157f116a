"""Turns what a user calls a language into its English name."""

from contextlib import suppress

from babel import Locale, UnknownLocaleError

from distill.util.errors import DistillError


def language_named(given: str) -> str:
    """Takes a code, as in `de` or `pt-BR`, or a name in English or in that language."""
    wanted = given.strip().casefold()
    names = Locale("en").languages
    for name in names.values():
        if name.casefold() == wanted:
            return name
    with suppress(ValueError, UnknownLocaleError):
        locale = Locale.parse(wanted.replace("-", "_"))
        if name := locale.english_name if "_" in wanted.replace("-", "_") else names.get(wanted):
            return name
        return names[locale.language]
    for code, name in names.items():
        with suppress(ValueError, UnknownLocaleError):
            if (Locale.parse(code).language_name or "").casefold() == wanted:
                return name
    raise DistillError(f"--language {given} is unknown. Give a code or a name, like de or German.")
