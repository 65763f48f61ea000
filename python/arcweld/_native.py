"""Loads the C++ library's binding."""

from importlib import resources

import tvm_ffi

native = tvm_ffi.load_module(str(resources.files("arcweld") / "lib" / "libarcweld_binding.so"))
