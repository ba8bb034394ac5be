"""Walks protobuf's wire format in place, so that a large field costs nothing until it is read.

Damaged bytes raise ValueError or LookupError.
"""

import mmap
from collections.abc import Iterator

Buffer = bytes | mmap.mmap | memoryview

VARINT, BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def all_fields(data: Buffer, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number and wire type of each field of a message, and where its value starts and ends."""
    while position < end:
        key, start = varint(data, position)
        wire_type = key & 7
        if wire_type == BYTES:
            size, start = varint(data, start)
            position = start + size
        elif wire_type == VARINT:
            position = varint(data, start)[1]
        else:
            position = start + _FIXED_SIZES[wire_type]
        if position > end:
            raise ValueError("a field runs past the end of its message")
        yield key >> 3, wire_type, start, position


def fields(data: Buffer, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each length-delimited field of a message."""
    for number, wire_type, start, stop in all_fields(data, position, end):
        if wire_type == BYTES:
            yield number, start, stop


def varint(data: Buffer, position: int) -> tuple[int, int]:
    """An unsigned number, and the position after it."""
    if (value := data[position]) < 128:
        return value, position + 1
    value = 0
    for index in range(10):
        byte = data[position + index]
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise ValueError("a number is longer than ten bytes")


def text(data: bytes | memoryview) -> str:
    return bytes(data).decode(errors="surrogateescape")


class Message:
    """The fields of one message, by their numbers.

    As in protobuf's own parsers, the last value of a plain field counts, the parts of a message
    that occurs twice are merged, and repeated numbers may be packed or not.
    """

    def __init__(self, data: Buffer, *spans: tuple[int, int]) -> None:
        self.data = data
        self.spans: dict[int, list[tuple[int, int]]] = {}
        for span in spans:
            for number, _, start, end in all_fields(data, *span):
                self.spans.setdefault(number, []).append((start, end))

    def __contains__(self, number: int) -> bool:
        return number in self.spans

    def message(self, number: int) -> "Message":
        return Message(self.data, *self.spans.get(number, ()))

    def messages(self, number: int) -> Iterator["Message"]:
        return (Message(self.data, span) for span in self.spans.get(number, ()))

    def blobs(self, number: int) -> list[bytes]:
        return [bytes(self.data[start:end]) for start, end in self.spans.get(number, ())]

    def texts(self, number: int) -> list[str]:
        return [text(blob) for blob in self.blobs(number)]

    def text(self, number: int) -> str:
        return self.texts(number)[-1] if number in self else ""

    def integers(self, number: int) -> list[int]:
        """As int64."""
        values = []
        for position, end in self.spans.get(number, ()):
            while position < end:
                value, position = varint(self.data, position)
                values.append((value + 2**63) % 2**64 - 2**63)
        return values

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]
