import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from corpus import CORPUS, needs_corpus
from support import npudbg

from npudbg.chips.card_names import card_kernel

RELEASED = Path(__file__).parents[2] / "traces/format-1-pytorch.db"


@pytest.mark.parametrize(
    ("op_type", "inputs", "name", "core"),
    [
        ("aten::addmm", 3, "aclnnAddmm_MatMulCommon_MatMulV2", "AI_CORE"),
        ("aten::add", 2, "aclnnAdd_AddAiCore_Add", "AI_VECTOR_CORE"),
        ("aten::mul_", 1, "aclnnInplaceMuls_MulAiCore_Mul", "AI_VECTOR_CORE"),
        ("aten::div", 1, "aclnnDivs_RealDivAiCore_RealDiv", "AI_VECTOR_CORE"),
        ("aten::sum", 1, "aclnnReduceSum_ReduceSumOpAiCore_ReduceSum", "MIX_AIV"),
        ("aclnnInplaceRelu", 1, "aclnnInplaceRelu_Relu_Relu", "AI_VECTOR_CORE"),
        ("npu::npu_fusion_attention", 3, "aclnnFlashAttentionScore_FlashAttentionScore_FlashAttentionScore", "MIX_AIC"),
    ],
)
def test_an_operator_has_the_name_that_real_profiles_show(op_type, inputs, name, core):
    assert card_kernel(op_type, inputs, 1) == (name, name.rpartition("_")[2], core)


@pytest.mark.parametrize("op_type", ["aten::linalg_svd", "mine::add", "Add", "aclnnNothing"])
def test_no_name_is_made_up(op_type):
    assert card_kernel(op_type, 1, 1) is None


@needs_corpus
def test_types_and_cores_agree_with_the_corpus():
    compared = set()
    for path in CORPUS.rglob("kernel_details.csv"):
        for row in csv.DictReader(path.read_text(errors="replace").splitlines()):
            function = re.match(r"aclnn[^_]+", row.get("Name") or "")
            card = card_kernel(function[0], 1, 1) if function else None
            if card and card.op_type == row.get("Type") and row["Name"].count("_") == 2:
                assert (card.name, card.core) == (row["Name"], row["Accelerator Core"])
                compared.add(card.name)
    assert len(compared) > 10


def test_a_simulated_profile_lies_beside_a_cards(tmp_path):
    trace = shutil.copy(RELEASED, tmp_path)
    table = tmp_path / "op_summary.csv"
    query = "SELECT DISTINCT card_name, card_type FROM tasks WHERE op_type = 'aten::mm'"
    (found,) = json.loads(npudbg("query", "--json", trace, query).stdout)
    assert found == {"card_name": "aclnnMm_MatMulCommon_MatMulV2", "card_type": "MatMulV2"}
    assert "aten::mm (MatMulV2)" in npudbg("report", trace).stdout
    npudbg("export", trace, "--format", "op-summary", "-o", table)
    assert "aclnnMm_MatMulCommon_MatMulV2,MatMulV2,simulated,AI_CORE" in table.read_text()
    operators = json.loads(npudbg("diff", "--json", trace, table, status=None).stdout)["operators"]
    (matmul,) = [row for row in operators if row["op_type"] == "MatMulV2"]
    assert matmul["a_runs"] > 0
    assert (matmul["a_runs"], matmul["a_ns"]) == (matmul["b_runs"], matmul["b_ns"])
