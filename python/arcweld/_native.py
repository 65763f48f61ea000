"""Loads the C++ library's binding."""

import os
from importlib import resources

# Without this switch, importing tvm-ffi asks PyTorch for a GPU. That starts the driver, which reads
# CUDA_VISIBLE_DEVICES only once. All that the switch turns off is two additions that PyTorch 2.11 has of its own.
_SWITCH = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
_before = os.environ.get(_SWITCH)
os.environ[_SWITCH] = "1"
try:
    import tvm_ffi
finally:
    if _before is None:
        del os.environ[_SWITCH]
    else:
        os.environ[_SWITCH] = _before

native = tvm_ffi.load_module(str(resources.files("arcweld") / "lib" / "libarcweld_binding.so"))
