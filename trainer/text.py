"""Users' text files, whichever program saved them."""

import chardet

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def decode(data: bytes, *, otherwise: str = "utf-8", errors: str = "strict") -> str:
    """As Unicode in any form, or else as `otherwise`. Code pages are never guessed: short files fool that."""
    # chardet forgives a cut-off last character, and would take a final é of a code page for one.
    padded, candidates = data + data[:4], (*_UNICODE, otherwise)
    found = chardet.detect(
        padded, max_bytes=len(padded) + 1, include_encodings=candidates, no_match_encoding=otherwise
    )
    return data.decode(found["encoding"] or otherwise, errors)
