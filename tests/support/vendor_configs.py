"""The `quantization_config` that each vendor's tool writes, and the label that it must get."""


def _args(bits, kind, strategy, **more):
    return {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True, **more}


def _compressed(form, weights, activations=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        **more,
    }


def _modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


def _quark(weight, inputs):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": ["lm_head"],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


def _torchao(name, version, **data):
    default = {"_type": name, "_version": version, "_data": data}
    return {"quant_method": "torchao", "quant_type": {"default": default}}


def _auto_round(bits, **more):
    return {"quant_method": "auto-round", "bits": bits, "group_size": 128, "sym": True, **more}


INT4, INT8 = _args(4, "int", "group", group_size=128), _args(8, "int", "channel")
_FP8 = _args(8, "float", "channel")
_NVFP4 = _args(4, "float", "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")
_MXFP4 = _args(4, "float", "group", group_size=32, scale_dtype="torch.uint8")
_INT8_TOKENS, _FP8_TOKENS = (_args(8, kind, "token", dynamic=True) for kind in ("int", "float"))
_QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
_QUARK_INT8 = {"dtype": "int8", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}
_QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}

# By a name for the test: the label, and the config.
CONFIGS = {
    "ct-w4a16": ("w4a16", _compressed("pack-quantized", INT4)),
    "ct-w8a16": ("w8a16", _compressed("pack-quantized", INT8)),
    "ct-w8a8": ("w8a8", _compressed("int-quantized", INT8, _INT8_TOKENS)),
    "ct-w4a8": ("w4a8", _compressed("int-quantized", INT4, _INT8_TOKENS)),
    "ct-w4afp8": ("w4afp8", _compressed("pack-quantized", INT4, _FP8_TOKENS)),
    "ct-fp8": ("fp8", _compressed("float-quantized", _FP8, _FP8_TOKENS)),
    "ct-fp8a16": ("fp8a16", _compressed("float-quantized", _FP8)),
    "ct-fp8-block": (
        "fp8_block",
        _compressed(
            "float-quantized",
            _args(8, "float", "block", block_structure=[128, 128]),
            _args(8, "float", "group", group_size=128, dynamic=True),
        ),
    ),
    "ct-nvfp4a16": ("nvfp4a16", _compressed("nvfp4-pack-quantized", _NVFP4)),
    "ct-nvfp4": (
        "nvfp4",
        _compressed("nvfp4-pack-quantized", _NVFP4, {**_NVFP4, "dynamic": "local"}),
    ),
    "ct-mxfp4a16": ("mxfp4a16", _compressed("mxfp4-pack-quantized", _MXFP4)),
    "ct-mxfp4": ("mxfp4", _compressed("mxfp4-pack-quantized", _MXFP4, {**_MXFP4, "dynamic": True})),
    "gptq": (
        "gptq",
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    ),
    "awq": ("awq", {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}),
    "fp8": ("fp8", {"quant_method": "fp8", "activation_scheme": "dynamic"}),
    "fp8-block": (
        "fp8_block",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "modelopt-fp8": ("fp8", _modelopt("FP8")),
    "modelopt-nvfp4": ("nvfp4", _modelopt("NVFP4", group_size=16)),
    "modelopt-nvfp4a16": ("nvfp4a16", _modelopt("W4A16_NVFP4", group_size=16)),
    "modelopt-mxfp8": ("mxfp8", _modelopt("MXFP8", group_size=32)),
    "auto-round-w4": ("w4a16", _auto_round(4, packing_format="auto_round:auto_gptq")),
    "auto-round-w8": ("w8a16", _auto_round(8, packing_format="auto_round:auto_gptq")),
    "quark-fp8": ("fp8", _quark(_QUARK_FP8, _QUARK_FP8)),
    "quark-int8": ("w8a8", _quark(_QUARK_INT8, _QUARK_INT8)),
    "quark-mxfp4": (
        "mxfp4",
        _quark({**_QUARK_MX, "is_dynamic": False}, {**_QUARK_MX, "is_dynamic": True}),
    ),
    "torchao-int8": ("w8a16", _torchao("Int8WeightOnlyConfig", 2)),
    "torchao-fp8a16": ("fp8a16", _torchao("Float8WeightOnlyConfig", 2)),
    "torchao-w8a8": ("w8a8", _torchao("Int8DynamicActivationInt8WeightConfig", 2)),
    "native-mxfp4": ("mxfp4a16", {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
}
