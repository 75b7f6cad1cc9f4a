"""The values of a quantized matrix, from the tensors that a checkpoint stores for it, with no quantization library.

Every layout comes down to `(code - zero point) * scale`, with one scale and zero point for each block of the matrix.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Parts = Mapping[str, Tensor]  # a module's stored tensors, by their names within it, such as `weight_scale`
Settings = Mapping[str, Any]  # a `quantization_config`

_CHUNK_VALUES = 1 << 20  # how many values are worked on at a time, which bounds the temporaries
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of FP4; the fourth bit is the sign
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # the MX formats' scales, which are powers of two
_MX_BLOCK, _NVFP4_BLOCK, _MODELOPT_FP8_BLOCK = (1, 32), (1, 16), (128, 128)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in its word each of eight consecutive codes lies
_INPUT_PARTS = ("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub")
# These methods agree on what `weight_scale` and its neighbours mean. Others use the same names for other things.
_SCALED_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "compressed-tensors", "modelopt")


class UnknownLayoutError(Exception):
    """Its message says what about the tensors is unknown or ambiguous."""


@dataclass(frozen=True)
class _Layout:
    rows: int
    codes: Callable[[slice], Tensor]  # [rows of the slice, columns or more], as numbers
    scales: Tensor  # [R, C], for R by C blocks
    block: tuple[int, int] | None = None  # its height and width, if the format fixes them
    zeros: Tensor | None = None  # [R, C]
    groups: Tensor | None = None  # [columns]: the block of each column, if the blocks are not runs of columns
    global_scale: float = 1.0


def is_plain(parts: Parts) -> bool:
    """Whether the module's `weight` holds its values as they are."""
    return (
        parts.keys() - _INPUT_PARTS == {"weight"}
        and parts["weight"].is_floating_point()
        and parts["weight"].itemsize > 1
    )


def dequantize(parts: Parts, columns: int, settings: Settings, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The [rows, columns] matrix, with any rows that pad it. Scales for the module's inputs are passed over."""
    # A layout removes the parts that it accounts for. One that is left over might change the values.
    unread = {name: part for name, part in parts.items() if name not in _INPUT_PARTS}
    method = str(settings.get("quant_method")).lower()
    _expect(method in ("gptq", "awq") or method.startswith(_SCALED_METHODS), f"its quant_method is {method}")
    layout = {"gptq": _gptq, "awq": _awq}.get(method, _scaled)(unread, columns, settings)
    _expect(not unread, f"it also has {', '.join(sorted(unread))}")
    height, width = _block_size(layout, columns, settings)
    groups = torch.arange(columns) // width if layout.groups is None else layout.groups.long()
    _expect(groups.shape == (columns,) and groups.min() >= 0, "its group indices do not fit it")
    _expect(layout.zeros is None or layout.zeros.shape == layout.scales.shape, "its zero points do not fit its scales")

    matrix = torch.empty(layout.rows, columns, dtype=dtype, device=device)
    step = max(_CHUNK_VALUES // columns // 32, 1) * 32  # so that no packed word is split
    for start in range(0, layout.rows, step):
        rows = slice(start, min(start + step, layout.rows))
        blocks = torch.arange(rows.start, rows.stop) // height
        values = layout.codes(rows)[:, :columns].float()
        if layout.zeros is not None:
            values -= layout.zeros[blocks].float()[:, groups]
        values *= (_scale_values(layout.scales[blocks]) * layout.global_scale)[:, groups]
        _expect(values.isfinite().all(), "its values are not finite")
        matrix[rows] = values
    return matrix


def _scaled(unread: dict[str, Tensor], columns: int, settings: Settings) -> _Layout:
    """The layouts of FP8 checkpoints, ModelOpt and compressed-tensors, which keep the matrix's rows as rows."""
    # In spite of its name, `weight_scale_inv` multiplies too.
    weight, scales = _take(unread, "weight", "weight_packed"), _take(unread, "weight_scale", "weight_scale_inv")
    zeros, groups = unread.pop("weight_zero_point", None), unread.pop("weight_g_idx", None)
    shape = unread.pop("weight_shape", None)
    _expect(weight.dim() == 2 and (shape is None or shape.tolist() == [len(weight), columns]), "its shape is another")
    if weight.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        _expect(zeros is None and groups is None, "it has four-bit floats with zero points or group indices")
        return _fp4(weight.view(torch.uint8), scales, unread, columns)
    block = _MX_BLOCK if scales.dtype in _E8M0 else None
    if scales.dim() == 4:
        scales, block = scales.squeeze((1, 3)), _MODELOPT_FP8_BLOCK
    if weight.dtype != torch.int32:
        _expect(weight.dtype in (*_FP8, torch.int8), f"it has scales, and values of type {weight.dtype}")
        _expect(weight.shape[1] == columns, f"it has {weight.shape[1]} columns for {columns}")
        return _Layout(len(weight), lambda rows: weight[rows], _grid(scales), block, _grid(zeros), groups)

    fitting = {bits for bits in _stated(settings, "num_bits") if weight.shape[1] == -(-columns // (32 // bits))}
    _expect(fitting in ({2}, {4}, {8}), "its configuration does not tell whether it has 2, 4 or 8 bits")
    bits = fitting.pop()
    offset = 1 << (bits - 1)  # signed codes are stored with this added
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack(zeros.T, bits).T[: len(scales)] - offset
    return _Layout(
        len(weight), lambda rows: _unpack(weight[rows], bits) - offset, _grid(scales), None, _grid(zeros), groups
    )


def _fp4(weight: Tensor, scales: Tensor, unread: dict[str, Tensor], columns: int) -> _Layout:
    _expect(2 * weight.shape[1] == columns, f"it has {weight.shape[1]} bytes for {columns} columns")
    table = torch.tensor([*_E2M1, *(-magnitude for magnitude in _E2M1)])

    def codes(rows: slice) -> Tensor:
        return table[_unpack(weight[rows], 4).long()]

    if scales.dtype in _E8M0:
        return _Layout(len(weight), codes, scales, _MX_BLOCK)
    _expect(scales.dtype == torch.float8_e4m3fn, f"it has bytes with scales of type {scales.dtype}")
    # ModelOpt stores NVFP4's second scale, and compressed-tensors its reciprocal.
    is_reciprocal = "weight_scale_2" not in unread
    second = _take(unread, "weight_scale_2", "weight_global_scale").double()
    return _Layout(
        len(weight), codes, scales, _NVFP4_BLOCK, global_scale=float(1 / second if is_reciprocal else second)
    )


def _gptq(unread: dict[str, Tensor], columns: int, settings: Settings) -> _Layout:
    """The matrix is transposed, and a word holds consecutive columns."""
    weight, scales, zeros = _take(unread, "qweight"), _take(unread, "scales"), _take(unread, "qzeros")
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _expect(version in ("gptq", "gptq_v2"), f"it is packed for {version}")
    # The configuration may give this module another width than the rest, so the shape decides.
    bits, remainder = divmod(8 * weight.itemsize * len(weight), columns)
    _expect(bits in (2, 4, 8) and not remainder, "it does not have 2, 4 or 8 bits")
    zeros = _unpack(zeros, bits)
    if version == "gptq":  # the first version stores each zero point less one
        zeros = (zeros + 1) % (1 << bits)
    groups = unread.pop("g_idx", None)
    return _Layout(weight.shape[1], lambda rows: _unpack(weight[:, rows].T, bits), scales.T, None, zeros.T, groups)


def _awq(unread: dict[str, Tensor], columns: int, settings: Settings) -> _Layout:
    """The matrix is transposed, and a word holds eight rows in an order of its own."""
    weight, scales, zeros = _take(unread, "qweight"), _take(unread, "scales"), _take(unread, "qzeros")
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    _expect(version == "gemm", f"it is packed for {version}")
    _expect(weight.dtype == torch.int32 and weight.shape == (columns, scales.shape[1] / 8), "it does not have 4 bits")

    def unpack(words: Tensor) -> Tensor:
        return _unpack(words, 4).reshape(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1).T

    def codes(rows: slice) -> Tensor:
        return unpack(weight[:, rows.start // 8 : rows.stop // 8])

    return _Layout(scales.shape[1], codes, scales.T, None, unpack(zeros))


def _block_size(layout: _Layout, columns: int, settings: Settings) -> tuple[int, int]:
    """The last block of a row or column may be cut short, so the number of scales does not always tell the size."""
    shape, grid = (layout.rows, columns), tuple(layout.scales.shape)
    if grid == (1, 1):
        return shape
    stated = [tuple(size) for key in ("weight_block_size", "block_structure") for size in _stated(settings, key)]
    stated += [(1, size) for size in _stated(settings, "group_size") if size > 0]
    # Groups within a row usually divide it. That is assumed only if nothing says otherwise.
    assumed = (1, columns // grid[-1]) if grid and columns % grid[-1] == 0 and not layout.block else None
    for sizes in ([*stated, layout.block], [assumed]):
        fitting = {size for size in sizes if size and grid == (-(-shape[0] // size[0]), -(-shape[1] // size[1]))}
        if len(fitting := {(min(height, shape[0]), min(width, shape[1])) for height, width in fitting}) == 1:
            return fitting.pop()
        _expect(not fitting, f"its scales fit blocks of {' and of '.join(map(str, sorted(fitting)))}")
    raise UnknownLayoutError(f"its configuration states no block size that gives {list(grid)} scales for {list(shape)}")


def _stated(settings: Settings, key: str) -> Iterator[Any]:
    """Every value that the configuration gives this property of weights. Different modules may have different ones."""
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    return (scheme[key] for scheme in (settings, *schemes) if scheme.get(key))


def _grid(values: Any) -> Any:
    """One value for the matrix, or one for each row, may be stored with fewer than two dimensions."""
    return values.reshape(-1, 1) if values is not None and values.dim() < 2 else values


def _scale_values(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype in _E8M0 else scales).float()


def _unpack(words: Tensor, bits: int) -> Tensor:
    """[N, W] integers to the [N, W * codes per word] unsigned codes that they hold, lowest bits first."""
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=torch.int32)
    return ((words.int()[..., None] >> shifts) & ((1 << bits) - 1)).flatten(1)


def _take(unread: dict[str, Tensor], *names: str) -> Tensor:
    _expect(unread.keys() & names, f"it has no {' or '.join(names)}")
    return next(unread.pop(name) for name in names if name in unread)


def _expect(condition: Any, otherwise: str) -> None:
    if not condition:
        raise UnknownLayoutError(otherwise)
