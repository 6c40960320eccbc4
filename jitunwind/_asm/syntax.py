"""Splits assembly text into statements, and statements into operands."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jitunwind._errors import UnwindError

LABEL = ":"
STRING = r'"(?:[^"\\\n]|\\.)*"'
CHARACTER = r"'(?:[^'\\\n]|\\.)'"
NAME = rf"(?:(?:[^\W\d]|[.$?])[\w.$?]*|{STRING})"

# After a space, `if` and the like more often start a comment. A real one has its `endif`.
_PREPROCESSOR = (
    r"#(?:if|else|define|include|error)\b"
    r"|#[ \t]*(?:(?:ifn?def|elif\w*|endif|undef)\b|define(?= +[A-Z_]{2})|include(?= *[<\"]))"
)
_COMMENT = (
    r"//.*|/\*(?s:.*?)(?:\*/|(?P<unclosed>\Z))"
    rf"|^[ \t]*(?:(?P<preprocessor>{_PREPROCESSOR})|#).*"
)
_COMMENTS = {
    "arm64": re.compile(rf"(?P<keep>{STRING}|{CHARACTER})|{_COMMENT}", re.MULTILINE),
    "arm": re.compile(
        rf"(?P<keep>{STRING}|{CHARACTER}|(?<=\S)@(?i:imgrel|secrel32)\b)|{_COMMENT}|@.*",
        re.MULTILINE,
    ),
}
_STATEMENT = re.compile(rf"(?:{STRING}|{CHARACTER}|[^;])+")
_LABEL = re.compile(rf"\s*({NAME}|[0-9]+)(?::|\s+:(?!\w+:))")
_ASSIGNMENT = re.compile(rf"({NAME})\s*=(?!=)(.*)")
_MNEMONIC = re.compile(r"([\w.]*)\s*(.*)")
_PUNCTUATION = re.compile(rf"{STRING}|{CHARACTER}|[,()\[\]{{}}]")
_NAME = re.compile(NAME)
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|[xX]([0-9a-fA-F]+)|(.))")
_ESCAPED = dict(zip(b"bfnrt\"'\\", b"\b\f\n\r\t\"'\\", strict=True))
_LONGEST_QUOTE = 80


class Statement(NamedTuple):
    """One label, instruction or directive, and where it stands in the source."""

    line: int
    name: str  # a mnemonic or a directive in lower case, or LABEL
    operands: str
    start: int = 0  # where it stands in the text, once that has `plain_line_ends`
    end: int = 0

    def __str__(self) -> str:
        if self.name == LABEL:
            return quote(f"{self.operands}:")
        return quote(f"{self.name} {self.operands}")


def quote(text: str) -> str:
    """Source text as a message shows it."""
    text = " ".join(text.split())
    return f"`{text}`" if len(text) <= _LONGEST_QUOTE else f"`{text[:_LONGEST_QUOTE]}...`"


def plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def statements(arch: str, text: str) -> Iterator[Statement]:
    text = _COMMENTS[arch].sub(_blank_comment, plain_line_ends(text))
    line_start = 0
    for number, line in enumerate(text.split("\n"), 1):
        for column, part in _parts(line) if ";" in line else ((0, line),):
            base, done = line_start + column, 0
            while ":" in part and (label := _LABEL.match(part, done)):
                done = label.end()
                yield Statement(number, LABEL, label[1], base + label.start(1), base + done)
            rest = part[done:].strip()
            end = base + len(part.rstrip())
            if "=" in rest and (assignment := _ASSIGNMENT.match(rest)):
                operands = f"{assignment[1]}, {assignment[2]}"
                yield Statement(number, ".set", operands, end - len(rest), end)
            elif rest:
                name, operands = _MNEMONIC.findall(rest)[0]
                yield Statement(number, name.lower(), operands, end - len(rest), end)
        line_start += len(line) + 1


def _parts(line: str) -> Iterator[tuple[int, str]]:
    return ((match.start(), match[0]) for match in _STATEMENT.finditer(line))


def _blank_comment(match: re.Match[str]) -> str:
    if match["unclosed"] is not None:
        return ";/*"  # refused as a statement, with its line
    if match["preprocessor"]:
        return match["preprocessor"].ljust(len(match[0]))  # likewise
    # Everything after the comment keeps its place.
    return match["keep"] or "\n".join(" " * len(line) for line in match[0].split("\n"))


def split(operands: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    if not operands:
        return []
    parts, start, depth = [], 0, 0
    for match in _PUNCTUATION.finditer(operands):
        if match[0] in "([{":
            depth += 1
        elif match[0] in ")]}":
            depth -= 1
        elif match[0] == "," and depth == 0:
            parts.append(operands[start : match.start()].strip())
            start = match.end()
    return [*parts, operands[start:].strip()]


def expect(operands: str, least: int, most: int | None = None) -> list[str]:
    """Split and count the operands. Those left out are empty strings."""
    most = least if most is None else most
    parts = split(operands)
    if not least <= len(parts) <= most:
        wanted = str(least) if least == most else f"{least} to {most}"
        raise UnwindError(f"expected {wanted} operand{'s' * (most != 1)}, found {len(parts)}")
    return parts + [""] * (most - len(parts))


def symbol_name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise UnwindError(f"expected a name, found {quote(text) if text else 'nothing'}")
    return text[1:-1] if text[0] == '"' else text


def unescape(quoted: str) -> bytes:
    """The bytes of a string or character literal."""

    def replace(match: re.Match[bytes]) -> bytes:
        octal, hexadecimal, letter = match.groups()
        if letter:
            value = _ESCAPED.get(letter[0])
        else:
            value = int(octal, 8) if octal else int(hexadecimal[-2:], 16)
        if value is None or value > 0xFF:
            raise UnwindError(f"{quote(match[0].decode(errors='replace'))} is not a valid escape")
        return bytes([value])

    try:
        return _ESCAPE.sub(replace, quoted[1:-1].encode(errors="surrogateescape"))
    except UnicodeEncodeError:
        raise UnwindError("the string is not valid Unicode") from None
