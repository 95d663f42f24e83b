"""Real text for the examples: Python's language reference, or a file of the user's."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def language_reference() -> str:
    """The text that Python's `help` shows, by Python's contributors, under the PSF licence."""
    return "".join(dict.fromkeys(topics.values()))  # Some topics have several names.


def paragraphs_of(text: str) -> list[str]:
    """The distinct paragraphs of prose, each on one line. Headings and code are left out."""
    prose = (x for x in text.split("\n\n") if len(x) > 120 and x[0].isupper())
    return list(dict.fromkeys(" ".join(x.split()) for x in prose))


def read_text(path: Path, encoding: str) -> str:
    """Reads a file in the encoding that its byte-order mark names, or else in `encoding`."""
    path = path.expanduser()
    try:
        with path.open("rb") as file:
            start = file.read(4)
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
        text = path.read_text(encoding := next(marked, encoding))
    except (OSError, LookupError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} ({error}); give its --encoding") from None
    if "\0" in text:
        raise ValueError(f"{path} is not {encoding} text (it holds NUL); give its --encoding")
    return text
