"""From an op's one declaration to its type checks, its registration with PyTorch, its gradient and its C++ call."""

from arcweld._library.binding import CONSTANTS, NativeFunction, call_native, check_native
from arcweld._library.declaration import Args
from arcweld._library.eager import is_recorded, is_transformed
from arcweld._library.op import Allocator, Op, like
from arcweld._library.writing import define_writing_op

__all__ = [
    "CONSTANTS",
    "Allocator",
    "Args",
    "NativeFunction",
    "Op",
    "call_native",
    "check_native",
    "define_writing_op",
    "is_recorded",
    "is_transformed",
    "like",
]
