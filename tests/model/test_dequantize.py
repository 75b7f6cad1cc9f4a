"""Each layout is written value by value in plain Python, and must come back as the matrix that it stands for."""

import pytest
import torch

from drafthead.model import dequantize as module
from drafthead.model.dequantize import UnknownLayoutError, dequantize

ROWS, COLUMNS = 72, 96
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK_VALUES", 1)  # 32 rows, so that the last chunk is short
    torch.manual_seed(0)


def read(parts, **settings):
    return dequantize(parts, COLUMNS, settings, torch.float32, torch.device("cpu"))


def spread(grid, height, width, groups=None):
    groups, grid = groups or [column // width for column in range(COLUMNS)], grid.float().tolist()
    return torch.tensor([[grid[row // height][group] for group in groups] for row in range(ROWS)])


def pack(codes, bits, order=None):
    """Consecutive codes of a row go into a 32-bit word, from its lowest bits up, in `order` if there is one."""
    count = 32 // bits
    order = order or range(count)
    words = [
        [
            sum(row[start + code] << (bits * place) for place, code in enumerate(order))
            for start in range(0, len(row), count)
        ]
        for row in codes.tolist()
    ]
    return torch.tensor(words).int()


def groups_of(*schemes):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate({"weights": s} for s in schemes))}


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2, torch.int8])
@pytest.mark.parametrize(
    ("name", "shape", "block", "settings"),
    [
        ("weight_scale", (), (ROWS, COLUMNS), {"quant_method": "modelopt"}),
        ("weight_scale", (1,), (ROWS, COLUMNS), {"quant_method": "fp8"}),
        ("weight_scale", (ROWS,), (1, COLUMNS), {"quant_method": "modelopt"}),
        ("weight_scale", (ROWS, 1), (1, COLUMNS), {"quant_method": "fbgemm_fp8"}),
        ("weight_scale", (ROWS, 3), (1, 32), groups_of({"group_size": 32})),
        # Blocks of 36 by 48 would give as many scales.
        ("weight_scale_inv", (2, 2), (64, 64), {"quant_method": "fp8", "weight_block_size": [64, 64]}),
        ("weight_scale", (5, 2), (16, 64), groups_of({"block_structure": [16, 64]}, {"group_size": 32})),
        ("weight_scale", (1, 1, 1, 1), (128, 128), {"quant_method": "modelopt"}),
    ],
)
def test_eight_bits(dtype, name, shape, block, settings):
    weight, scales = (20 * torch.randn(ROWS, COLUMNS)).to(dtype), torch.rand(shape)
    expected = weight.float() * spread(scales.reshape(-(-ROWS // block[0]), -1), *block)
    assert torch.equal(read({"weight": weight, name: scales, "input_scale": torch.tensor(3.0)}, **settings), expected)


def test_mxfp8():
    weight, exponents = torch.randn(ROWS, COLUMNS).to(FP8), torch.randint(120, 130, (ROWS, 3))
    expected = weight.float() * spread(2.0 ** (exponents - 127), 1, 32)
    assert torch.equal(read({"weight": weight, "weight_scale": exponents.byte()}, quant_method="modelopt"), expected)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("is_plain", [True, False])
def test_packed_integers(bits, is_plain):
    half = 2 ** (bits - 1)
    codes, zeros = torch.randint(-half, half, (ROWS, COLUMNS)), torch.randint(-half, half, (ROWS + 8, 3))
    scales, groups = torch.rand(ROWS, 3).half(), (torch.randperm(COLUMNS) // 32).tolist()
    parts = {"weight_packed": pack(codes + half, bits), "weight_scale": scales}
    parts["weight_shape"], expected = torch.tensor([ROWS, COLUMNS]), codes * spread(scales, 1, 32)
    if not is_plain:
        parts |= {"weight_zero_point": pack(zeros.T + half, bits).T, "weight_g_idx": torch.tensor(groups)}
        expected = (codes - spread(zeros, 1, 32, groups)) * spread(scales, 1, 32, groups)
    settings = groups_of({"num_bits": 4, "group_size": 16}, {"num_bits": bits, "group_size": 32})
    assert torch.equal(read(parts, **settings), expected)


def fp4():
    """Bytes, and their values by the definition of E2M1."""
    codes = torch.randint(16, (ROWS, COLUMNS))
    sign, exponent, mantissa = codes // 8, codes // 2 % 4, codes % 2
    magnitudes = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), (1 - 2 * sign) * magnitudes


def test_nvfp4():
    (weight, values), scales = fp4(), (100 * torch.rand(ROWS, 6)).to(FP8)
    expected = values * spread(scales, 1, 16) / 8
    modelopt = {"weight": weight, "weight_scale": scales, "weight_scale_2": torch.tensor(1 / 8)}
    compressed = {"weight_packed": weight, "weight_scale": scales, "weight_global_scale": torch.tensor([8.0])}
    assert torch.equal(read(modelopt, quant_method="modelopt"), expected)
    assert torch.equal(read(compressed, quant_method="compressed-tensors"), expected)


@pytest.mark.parametrize("types", [(torch.uint8, torch.uint8), (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)])
def test_mxfp4(types):
    (weight, values), exponents = fp4(), torch.randint(120, 130, (ROWS, 3))
    parts = {"weight_packed": weight.view(types[0]), "weight_scale": exponents.byte().view(types[1])}
    assert torch.equal(read(parts, quant_method="mxfp4"), values * spread(2.0 ** (exponents - 127), 1, 32))


def transposed(bits):
    return torch.randint(2**bits, (ROWS, COLUMNS)), torch.randint(2**bits, (ROWS, 3)), torch.rand(ROWS, 3).half()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("version", "less"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq(bits, version, less):
    (codes, zeros, scales), groups = transposed(bits), (torch.randperm(COLUMNS) // 32).tolist()
    parts = {"qweight": pack(codes, bits).T, "qzeros": pack((zeros.T - less) % 2**bits, bits), "scales": scales.T}
    found = read(parts | {"g_idx": torch.tensor(groups)}, quant_method="gptq", checkpoint_format=version)
    assert torch.equal(found, (codes - spread(zeros, 1, 32, groups)) * spread(scales, 1, 32, groups))


def awq():
    (codes, zeros, scales), order = transposed(4), [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"qweight": pack(codes.T, 4, order), "qzeros": pack(zeros.T, 4, order), "scales": scales.T}
    return parts, (codes - spread(zeros, 1, 32)) * spread(scales, 1, 32)


def test_awq():
    parts, expected = awq()
    assert torch.equal(read(parts, quant_method="awq", version="GEMM", group_size=32), expected)


BYTES = {"weight": torch.ones(ROWS, COLUMNS).to(FP8), "weight_scale": torch.ones(())}
NIBBLES = {"weight": torch.ones(ROWS, 48).byte(), "weight_scale": torch.ones(ROWS, 6).to(FP8)}
WORDS = {"weight_packed": torch.ones(ROWS, 24).int(), "weight_scale": torch.ones(ROWS, 1)}
BLOCKS = BYTES | {"weight_scale": torch.ones(2, 2)}


@pytest.mark.parametrize(
    ("parts", "settings", "words"),
    [
        (BYTES, {"quant_method": "bitnet"}, "bitnet"),
        ({"weight": BYTES["weight"]}, {}, "no weight_scale"),
        (BYTES | {"pre_quant_scale": torch.ones(COLUMNS)}, {}, "also has pre_quant_scale"),
        (BYTES | {"weight": torch.ones(ROWS, COLUMNS)}, {}, "torch.float32"),
        (BYTES | {"weight_scale": torch.tensor(torch.nan)}, {}, "not finite"),
        (BLOCKS, {}, "no block size"),
        (BLOCKS, groups_of({"block_structure": [64, 64]}, {"block_structure": [48, 48]}), "fit blocks of"),
        (NIBBLES, {}, "no weight_scale_2"),
        (NIBBLES | {"weight_scale": torch.ones(ROWS, 6)}, {}, "bytes with scales of type"),
        (WORDS, groups_of({"num_bits": 7}, {"num_bits": 8}), "2, 4 or 8 bits"),
        (awq()[0], {"quant_method": "awq", "version": "gemv"}, "gemv"),
        (awq()[0], {"quant_method": "gptq"}, "2, 4 or 8 bits"),
        (awq()[0], {"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
    ],
)
def test_what_is_unknown_or_ambiguous_is_refused(parts, settings, words):
    with pytest.raises(UnknownLayoutError, match=words):
        read(parts, **{"quant_method": "modelopt", **settings})
