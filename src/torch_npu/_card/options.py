"""The options that a program sets while it runs, by upstream's names and with its string values."""

import os
from collections.abc import Mapping

from torch_npu._card import errors, runtime
from torch_npu._card.per_chip import PerChip

# The options registered in upstream's torch_npu/csrc/framework/interface/EnvVariables.cpp.
_NAMES = """
    ACL_AICORE_NUM ACL_DEBUG_DIR ACL_OPTYPELIST_FOR_IMPLMODE ACL_OP_COMPILER_CACHE_DIR ACL_OP_COMPILER_CACHE_MODE
    ACL_OP_DEBUG_LEVEL ACL_OP_DEBUG_OPTION ACL_OP_SELECT_IMPL_MODE ACL_PRECISION_MODE ALLOW_CONV_HF32
    ALLOW_INTERNAL_FORMAT ALLOW_MATMUL_HF32 CUBE_MATH_TYPE FORCE_ACLNN_OP_LIST MM_BMM_ND_ENABLE
    NPU_FUZZY_COMPILE_BLACKLIST OP_HOOK_ENABLE STRONG_CONSISTENCY TORCH_NPU_USE_COMPATIBLE_IMPL autotune
    autotunegraphdumppath bmmv2_enable jitCompile jitCompileInit mdldumpconfigpath mdldumpswitch
"""
_NOT_EMULATED = {"mdldumpswitch": "CANN's dump of operator data", "OP_HOOK_ENABLE": "The C++ op hook"}
_HAS_OLDER_KERNELS = PerChip(True, A5=False)
_NEED_OLDER_KERNELS = {"jitCompile": "jit_compile", "ALLOW_INTERNAL_FORMAT": "allow_internal_format"}

_values: dict[str, str] = {}


def get(name: str) -> str | None:
    """None until the program sets it."""
    return _values.get(name)


def update(values: Mapping[str, str]) -> None:
    """Sets all of `values`, or none of them if one is refused."""
    _values.update({name: _vet(name, value) for name, value in values.items()})


def switch(name: str, on: object) -> None:
    update({name: "enable" if on else "disable"})


def allow_internal_format() -> bool:
    chip = runtime.chip()
    return _HAS_OLDER_KERNELS.here and _is_on("ALLOW_INTERNAL_FORMAT", default=not chip.is_a2_or_later)


def jit_compile() -> bool:
    chip = runtime.chip()
    return _HAS_OLDER_KERNELS.here and _is_on("jitCompile", default=chip.soc_version < 220)


def matmul_allow_hf32() -> bool:
    return _is_on("ALLOW_MATMUL_HF32", default=False)


def conv_allow_hf32() -> bool:
    return _is_on("ALLOW_CONV_HF32", default=True)


def use_compatible_impl() -> bool:
    name = "TORCH_NPU_USE_COMPATIBLE_IMPL"
    return _values.get(name, os.environ.get(name, "")).strip() == "1"


def _is_on(name: str, default: bool) -> bool:
    return {"enable": True, "disable": False}.get(_values.get(name, ""), default)


def _vet(name: str, value: str) -> str:
    if name not in _NAMES.split():
        raise RuntimeError(f"invalid npu option name:{name}")
    if value == "enable" and name in _NOT_EMULATED:
        raise NotImplementedError(f"{_NOT_EMULATED[name]} ({name}) needs CANN and a card, and is not emulated.")
    if value == "enable" and name in _NEED_OLDER_KERNELS and not _HAS_OLDER_KERNELS.here:
        errors.warn_once(
            f"Current device only support {_NEED_OLDER_KERNELS[name]}=False, "
            "the requested value True is invalid and has been reverted to False."
        )
        return "disable"
    return value
