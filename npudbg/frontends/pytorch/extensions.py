"""What a C++ extension needs of torch_npu: its headers and library, the current stream, and device addresses."""

from typing import Any

from npudbg.frontends.pytorch import session

__all__ = ["NpuExtension"]


def address_of(pointer: int) -> int:
    """Return the device address behind a tensor's `data_ptr()`. Any other number stays as it is."""
    for account in session.current().accounts.values():
        if (address := account.memory.address_of(pointer)) is not None:
            return int(address)
    return pointer


def NpuExtension(name: str, sources: list[str], *arguments: Any, **options: Any) -> Any:
    """Return a setuptools extension that is built against PyTorch and the stand-in toolkit."""
    from torch.utils.cpp_extension import CppExtension

    from npudbg.frontends.native import toolkit

    root = toolkit.root()
    for key, own in (("include_dirs", root / "include"), ("library_dirs", root / "lib64"), ("libraries", "ascendcl")):
        options[key] = [*options.get(key, ()), str(own)]
    options["runtime_library_dirs"] = [*options.get("runtime_library_dirs", ()), str(root / "lib64")]
    return CppExtension(name, sources, *arguments, **options)
