"""The options of the vendor's converter, which `npudbg compile` and `atc` share."""

from pathlib import Path
from typing import Any

import click

from npudbg.cli.output import note
from npudbg.errors import NpudbgError

_HONOURED = {
    "model": "The ONNX model.",
    "input_shape": "Shapes of inputs, such as x:1,3,224,224;y:-1,8. -1 leaves a size open, and 1~8 bounds it.",
    "input_format": "The layout that the inputs already have: NCHW, NHWC, ND, NCDHW or NDHWC.",
    "dynamic_batch_size": "The batch sizes to choose from at run time, such as 1,2,4.",
    "dynamic_image_size": "The heights and widths to choose from, such as 224,224;448,448.",
    "dynamic_dims": "The choices for all open sizes, such as 1,16;2,32.",
    "insert_op_conf": "A file of AIPP settings. The inputs that it names then take a picture's bytes.",
    "input_fp16_nodes": "Inputs that take float16, such as x;y.",
    "out_nodes": "The outputs, such as conv1:0;conv2:0. What comes after them is dropped.",
    "output_type": "FP32, FP16, UINT8 or INT8, for all float outputs or as NODE:INDEX:TYPE.",
    "precision_mode": "force_fp16, allow_fp32_to_fp16, allow_mix_precision or must_keep_origin_dtype.",
    "precision_mode_v2": "The same choice in other words: fp16, mixed_float16 or origin.",
    "keep_dtype": "A file that lists the nodes that keep their own types, one on each line.",
    "singleop": "A JSON list of operators to compile in place of a model. The output is then a folder.",
    "soc_version": "The chip that it is meant for.",
}
_IGNORED = """ac_parallel_enable aicore_num auto_tune_mode buffer_optimize check_report debug_dir deterministic
disable_reuse_memory display_model_info enable_graph_parallel enable_scope_fusion_passes enable_single_stream
enable_small_channel export_compile_stat external_weight fusion_switch_file host_env_cpu host_env_os log mdl_bank_path
op_bank_path op_compiler_cache_dir op_compiler_cache_mode op_debug_config op_debug_level op_precision_mode
op_select_implmode optypelist_for_implmode save_original_model shape_generalized_build_mode status_check
tiling_schedule_optimize virtual_type weight"""
"""Options that steer the vendor's kernels, logs and caches."""
_ONLY_WHEN_OFF = """compress_weight_conf compression_optimize_conf customize_dtypes enable_compress_weight
is_input_adjust_hw_layout is_output_adjust_hw_layout mode modify_mixlist om op_name_map sparsity"""
"""Options that would change what is written, and that npudbg lacks."""
_TO_ONNX = {
    "0": ("Caffe", "a converter such as caffe2onnx"),
    "1": ("MindSpore", 'mindspore.export(net, x, file_name="model", file_format="ONNX")'),
    "3": ("TensorFlow", "`python -m tf2onnx.convert --graphdef MODEL.pb --inputs X:0 --outputs Y:0 --output M.onnx`"),
}
_FRAMEWORKS_BY_SUFFIX = {".prototxt": "0", ".caffemodel": "0", ".air": "1", ".mindir": "1", ".pb": "3"}
_ONNX = "5"
_CHOICES = {"framework": (*_TO_ONNX, _ONNX), "input_format": ("NCHW", "NHWC", "ND", "NCDHW", "NDHWC")}
_NEAREST_CHIPS = {
    **dict.fromkeys(("ascend310p1", "ascend310p2", "ascend310p4"), "Ascend310P3"),
    **dict.fromkeys(("ascend310b2", "ascend310b3"), "Ascend310B1"),
    **dict.fromkeys(("ascend910", "ascend910b", "ascend910proa", "ascend910prob", "ascend910premiuma"), "Ascend910A"),
    "ascend910b2c": "Ascend910B2",
    "ascend910b4-1": "Ascend910B4",
}


def converter_options(command: Any) -> Any:
    """Add the options to a command, each spelled with underscores and with dashes."""
    for name in reversed([*_HONOURED, "framework", "input_shape_range", *_IGNORED.split(), *_ONLY_WHEN_OFF.split()]):
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
        text = _HONOURED.get(name)
        # A switch such as --save_original_model may stand without a value.
        bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if name in _IGNORED.split() else {}
        kind = click.Choice(_CHOICES[name], case_sensitive=False) if name in _CHOICES else None
        command = click.option(*spellings, name, type=kind, metavar="TEXT", help=text, hidden=not text, **bare)(command)
    return command


def _refuse_other_frameworks(framework: str, model: str) -> None:
    framework = framework or _FRAMEWORKS_BY_SUFFIX.get(Path(model).suffix.lower(), _ONNX)
    if framework in _TO_ONNX:
        name, way = _TO_ONNX[framework]
        raise NpudbgError(
            f"npudbg compiles ONNX models only, and {model or 'this'} is given as a {name} model. "
            f"Convert it to ONNX with {way}, and then pass that file with --framework=5."
        )


def _chip_name(given: str) -> str:
    from npudbg.chips.catalog import load_chip

    if nearest := _NEAREST_CHIPS.get(given.lower()):
        note(f"npudbg has no description of {given}, and compiles for the nearest chip, {nearest}.")
    return load_chip(nearest or given).name


def honoured(given: dict[str, str | None]) -> dict[str, str]:
    """Return the options that decide the result. Those that npudbg lacks are refused, or ignored with a note."""
    options = {name: (value or "").strip() for name, value in given.items()}
    _refuse_other_frameworks(options["framework"], options["model"])
    for name in _ONLY_WHEN_OFF.split():
        if set(options[name].lower().split(",")) - {"", "0", "false"}:
            raise NpudbgError(f"npudbg does not support --{name}={options[name]}. Leave it out.")
    options["input_shape"] = ";".join(filter(None, (options["input_shape"], options["input_shape_range"])))
    if options["soc_version"]:
        options["soc_version"] = _chip_name(options["soc_version"])
    return {name: options[name] for name in _HONOURED}


def note_ignored(given: dict[str, str | None]) -> None:
    if ignored := [f"--{name}" for name in _IGNORED.split() if given[name]]:
        note(
            f"Ignored, since npudbg's results do not depend on {'them' if ignored[1:] else 'it'}: {', '.join(ignored)}."
        )
