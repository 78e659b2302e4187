"""The Python version of a serialized lambda. This module does not import Keras.

Keras stores a lambda as a marshalled code object, without the version. Unmarshalling or running
another version's bytecode can crash the interpreter, so the version is read from the raw bytes.
"""

import base64
import platform
import struct

# The type code, five counts and flags, and the type code and length of the bytecode string.
_CODE_HEADER = struct.Struct("<B5iBi")
_BYTES_TYPE_CODE = ord("s")
_REFERENCE_FLAG = 0x80
_CACHE_OPCODE = 0

# From Python 3.11, a function body starts with `RESUME 0`. The key is that instruction's opcode,
# and whether an inline cache entry follows it.
_VERSIONS_BY_SIGNATURE = {
    (151, False): "3.11 or 3.12",
    (149, False): "3.13",
    (128, False): "3.14",
    (128, True): "3.15",
}
_RESUME_OPCODES = {opcode for opcode, _ in _VERSIONS_BY_SIGNATURE}
_VERSION_WITHOUT_RESUME = "3.10 or earlier"


class BytecodeVersionError(ValueError):
    """A lambda was saved by another Python version. The message names both versions."""


def check_bytecode_version(encoded_code: str) -> None:
    """Raise `BytecodeVersionError` unless this interpreter can run the base64 code object."""
    saved_version = _infer_version(_extract_bytecode(base64.b64decode(encoded_code)))
    if saved_version != _infer_version((lambda: None).__code__.co_code):
        raise BytecodeVersionError(
            f"was saved by Python {saved_version}, and cannot run in Python "
            f"{platform.python_version()}"
        )


def _extract_bytecode(marshalled_code: bytes) -> bytes:
    """Return the bytecode, or nothing if the header has the layout of Python 3.8 to 3.10."""
    *_, type_code, length = _CODE_HEADER.unpack_from(marshalled_code)
    if type_code & ~_REFERENCE_FLAG != _BYTES_TYPE_CODE:
        return b""
    return marshalled_code[_CODE_HEADER.size :][:length]


def _infer_version(bytecode: bytes) -> str:
    for opcode, argument, next_opcode in zip(bytecode[::2], bytecode[1::2], bytecode[2::2]):
        if opcode in _RESUME_OPCODES and argument == 0:
            signature = (opcode, next_opcode == _CACHE_OPCODE)
            return _VERSIONS_BY_SIGNATURE.get(signature, "of an unknown version")
    return _VERSION_WITHOUT_RESUME
