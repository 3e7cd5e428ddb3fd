"""Printing the papers' symbols where the output's encoding lacks them, as a redirected one does on Windows."""

import codecs
import io
import sys
import unicodedata

_SPELLINGS = {"‖": "||", "≤": "<=", "≥": ">=", "≈": "~", "−": "-", "→": "->", "∞": "inf", "√": "sqrt", "∫": "integral "}
_SPELLINGS |= {"λ": "lambda", "²": "^2", "\N{COMBINING DOT ABOVE}": "'"}


def _spelled(symbol: str) -> str:
    if symbol.isascii() or symbol in _SPELLINGS:
        return _SPELLINGS.get(symbol, symbol)
    if (parts := unicodedata.normalize("NFKD", symbol)) != symbol:
        return "".join(map(_spelled, parts))
    name = unicodedata.name(symbol, "")
    return name.split()[-1].lower() if name.startswith("GREEK") else "" if name.startswith("COMBINING") else "?"


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(map(_spelled, error.object[error.start : error.end])), error.end


def spell_out_missing_symbols() -> None:
    codecs.register_error("spell_out", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="spell_out")
