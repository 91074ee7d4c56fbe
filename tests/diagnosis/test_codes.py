import json

import pytest
from support import npudbg

from npudbg.diagnosis.codes import Code, meaning
from npudbg.diagnosis.error_bits import ERROR_BITS, bits_from_words, error_bits_meaning

LOG = (
    "[ERROR] RUNTIME(41,python3):2025-05-08-09:56:18.522.534 [a.cc:1]41 Print:The error from device(chipId:3, dieId:0),"
    " serial number is 1, there is an aivec error exception, core id is 5, error code = 0, dump info: pc start: 0x10\n"
    "[ERROR] RUNTIME(41,python3):2025-05-08-09:56:18.522.535 [a.cc:1]41 Print:The extend info: errcode:({words})\n"
    "[ERROR] ASCENDCL(41,python3):2025-05-08-09:56:18.522.700 [a.cc:3]41 Sync:failed, runtime result = {code}\n"
)


def test_no_two_codes_share_a_number_and_each_has_a_meaning():
    assert len(Code) == len(Code.__members__)
    assert [code.name for code in Code if not code.meaning] == []


@pytest.mark.parametrize(
    ("code", "words"),
    [(100004, "written"), (148049, "operator package"), (207004, "no device"), (507033, "started"), (507916, "CCU")],
)
def test_a_code_is_explained(code, words):
    assert words in meaning(code)


def test_every_error_bit_has_a_name_of_its_own():
    assert list(ERROR_BITS) == list(range(176))
    assert len({name for name, _ in ERROR_BITS.values()}) == 176


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ((1 << 63, 0, 0), "BIU_DFX_ERR"),
        ((0, 0x8000, 0), "CCU_BUS_ERR"),
        ((0, 0, 1), "MTE_TIMEOUT"),
        ((0, 0, 1 << 16), "MTE_ERR_L0C_RDWR_CFLT"),
        ((0, 0, 1 << 32), "VEC_DATA_EXCPT_MTE"),
        ((0, 0, 1 << 62), "VEC_ERR_PARITY_ERR"),
    ],
)
def test_each_word_of_a_logs_errcode_names_its_own_bits(words, name):
    bits = bits_from_words(words)
    assert bits.bit_count() == 1
    assert error_bits_meaning(bits).startswith(f"{name}: ")


def test_a_log_is_explained_by_its_third_word_and_a_rare_code():
    log = LOG.format(words="0, 0, 0x20000000000", code=507045)
    (dump,) = json.loads(npudbg("dump", "--json", "-", input=log, status=None).stdout)["dumps"]
    assert dump["error_bits"] == 1 << 154
    assert dump["error_bits_meaning"].startswith("VEC_UB_ADDR_WRAP_AROUND")
    assert "writing out of bounds" in " ".join(dump["explanations"])
