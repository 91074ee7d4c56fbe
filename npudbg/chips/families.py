"""Sorts operator types into families that cost alike. A type that is not listed goes by the words in its name."""

import re
from functools import cache
from typing import NamedTuple

CUBE_FAMILIES = ("matmul", "convolution", "attention")

# The first pattern that fits wins. Steps are vector instructions per element, counted from each formula.
_RULES = [
    ("layout", "^transmatmulweight", 2),
    ("attention", "attention|flashattn|mlaprolog", 0),
    ("convolution", r"conv[123]d|^conv(transpose|integer)?$|convolution|^deconv", 0),
    ("matmul", "^(einsum|lstm|gru|rnn)$", 0),
    ("matmul", "matmul|gemm(?!a)|^linear|^fullyconn|^(b?add|int|scaled|grouped)?b?mm$|^(add)?mv$|^ffn$", 0),
    ("optimiser", "^apply(?!rotary|topk)|adam|^lamb|sgd|rmsprop|adagrad|momentum", 16),
    ("reduce", "lpnorm|^norm$|vectornorm", 2),
    ("norm", "norm.*(grad|back)|^bn.*grad", 20),
    ("norm", "layernorm|groupnorm|batchnorm|instancenorm|^bn(training|infer)", 8),
    ("norm", "norm(?!al)|normalization|^lrn$", 6),
    ("softmax", "softmax|crossentropy", 8),
    ("pool", "pool.*argmax", 45),
    ("pool", "pool|resize|upsample|gridsampl|roialign", 9),
    ("reduce", "^npumoegatingtopk", 24),
    ("norm", "^npu(dynamic|dequantswiglu)quant", 8),
    ("gather", "gather|embedding(?<!positionembedding)|scatter|^index|maskedselect|onehot|segment|moe", 1),
    ("reduce", "sort", 80),
    ("reduce", "topk|unique|median|kthvalue", 24),
    ("reduce", "reduce|^arg(max|min)|^cum|nonzero|loss|^(sum|mean|all|any|a?max|a?min|var|std|prod)$|biasaddgrad", 2),
    ("layout", "^transdata|formatcast", 2),
    ("transpose", "permute|transpose|spaceto|tospace|im2col|col2im|reverse|^roll|^flip", 2),
    (
        "slice",
        "slice|concat|^cat$|^stack$|constantpad|selectback|split|^(un)?pack|^pad|pad(v\\d|d)?$"
        "|asstrided|viewcopy|^tile|repeat|^tri[ul]|cache",
        1,
    ),
    ("fill", "memset|like$|^fill|broadcast|^expand|^range|^zero|^ones|^one$|^full|^arange", 1),
    ("copy", "tensormove|identity|^assign$|copy|memcpy", 1),
    ("cast", "cast|quant", 1),
    ("elementwise", "(glu|gelu|silu|swish).*(grad|back)", 14),
    ("elementwise", "gelu|^sin|^cos|^tan|^erf|^pow|^a(sin|cos|tan)|mish|rand|uniform|normal|bernoulli|bitmask", 12),
    ("elementwise", "glu|silu|swish|sigmoid|softplus|elu(?<!relu)", 6),
    ("elementwise", "rotary|rope|dropout", 5),
    ("elementwise", "div|^exp|^log(?!ical)|sqrt|recipro|select|where|maskedfill|addcmul|lerp|clip|clamp|grad", 2),
]


VARIANTS = {
    "decode": ("attention", "incre|paged"),
    "quantised": ("matmul", "quant"),
    "select": ("elementwise", "select|where|maskedfill"),
    "index": ("gather", "^index(?!select)"),
    "segment": ("gather", "segment|embeddingdense"),
    "quantise": ("cast", "quant"),
    "sort": ("reduce", "sort"),
}
"""Parts of a family that have parameters of their own, each with its family and its pattern.

A chip that has none for a variant uses the family's.
"""


class Kind(NamedTuple):
    family: str
    steps: float
    variant: str | None = None


FAMILIES = tuple(dict.fromkeys(family for family, _, _ in _RULES))


@cache
def kind_of(op_type: str) -> Kind:
    name = op_type.lower().rpartition("::")[2].replace("_", "")
    for prefix in ("onnx.", "aclnn", "foreach", "inplace"):
        name = name.removeprefix(prefix)
    for family, pattern, steps in _RULES:
        if re.search(pattern, name):
            own = (one for one, (parent, words) in VARIANTS.items() if parent == family and re.search(words, name))
            return Kind(family, steps, next(own, None))
    return Kind("elementwise", 1)
