"""The tensors in which checkpoints store a quantised matrix, and what they mean.

Each reader takes them by their suffixes. W is [out, in], and low bits come first in any packing.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from volery.kernels.quantised import Format, Quantised, pack_nibbles, unpack_nibbles, widened
from volery.protos.api.errors import SetupError, first_line
from volery.workers.models.layers.stored import Shape
from volery.workers.models.quantised.scheme import Scheme
from volery.workers.models.stored_forms import QUANTISED, Fetch, Stored, fetching

Tensors = Mapping[str, Tensor]
Reader = Callable[[Tensors, Scheme], Quantised]

_SCALES = "_scale", "_scale_inv", "_scale_2", "_global_scale", "_zero_point", "_g_idx"
_GPTQ = "qweight", "qzeros", "scales", "g_idx"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of eight columns in its word


def join_quantised(copies: dict[str, list[Stored]], scheme: Scheme) -> None:
    """Replace the tensors of each quantised matrix by one, under the matrix's own name.

    A tensor that is stored twice stays, and so is reported as unused.
    """
    single = {name: found[0] for name, found in copies.items() if len(found) == 1}
    stated = (name for name in single if name.endswith("weight_shape"))
    with fetching() as fetch:
        depths = {name: int(widened(fetch(single[name])).flatten()[-1]) for name in stated}

    def join(name: str, stem: str, suffixes: tuple[str, ...], read: Reader, shape: Shape) -> None:
        pieces = {
            x: copies.pop(stem + x)[0]
            for x in suffixes
            if stem + x in single and stem + x in copies
        }
        make = partial(_make, pieces, read, scheme)
        copies.setdefault(name, []).append(codes._replace(shape=shape, dtype=QUANTISED, make=make))

    for name, codes in single.items():
        if len(codes.shape) < 2:
            continue
        *rows, columns = codes.shape
        if (stem := name.removesuffix("_blocks")) != name and len(rows) == 3:
            join(stem, stem, ("_blocks", "_scales"), _gpt_oss, (rows[0], 32 * rows[2], rows[1]))
        elif name.endswith(".qweight") and scheme.method in ("awq", "gptq"):
            stem = name.removesuffix("qweight")
            shape = _qweight_shape(codes, single.get(f"{stem}qzeros"), scheme)
            join(f"{stem}weight", stem, _GPTQ, _awq if scheme.method == "awq" else _gptq, shape)
        elif (stem := name.removesuffix("_packed")) != name and scheme.method:
            suffixes = "_packed", "_shape", *_SCALES
            if codes.dtype == "U8":
                join(stem, stem, suffixes, _fp4, (*rows, 2 * columns))
            else:
                depth = depths.get(f"{stem}_shape", 0)
                join(stem, stem, suffixes, partial(_packed_integers, depth), (*rows, depth))
        elif (
            codes.dtype in ("F8_E4M3", "I8", "U8")
            and scheme.method
            and not name.endswith(("_scales", *_SCALES))
        ):
            read, per_byte = (_fp4, 2) if codes.dtype == "U8" else (_bytes, 1)
            join(name, name, ("", *_SCALES), read, (*rows, per_byte * columns))


def _make(pieces: dict[str, Stored], read: Reader, scheme: Scheme, fetch: Fetch) -> Quantised:
    tensors = {suffix: widened(fetch(x)) for suffix, x in pieces.items()}
    name = next(iter(pieces.values())).name
    try:
        weight = read(tensors, scheme)
        if weight.zeros is not None and weight.zeros.shape != weight.scales.shape:
            raise ValueError("its zero points do not fit its scales")
        if not weight.takes_kernels:
            raise ValueError(f"groups of {weight.group} are not supported")
        return weight
    except KeyError as error:
        raise SetupError(f"{name} is quantised, but lacks its tensor {error}") from None
    except (ValueError, RuntimeError, IndexError) as error:
        raise SetupError(f"{name} cannot be read as quantised: {first_line(error)}") from error


def _bytes(t: Tensors, scheme: Scheme) -> Quantised:
    """FP8 or int8. Despite its name, `weight_scale_inv` multiplies too."""
    codes, scales = t[""], t["_scale_inv"] if "_scale_inv" in t else t["_scale"]
    if "_zero_point" in t and t["_zero_point"].float().any():
        raise ValueError("8-bit weights with zero points are not supported")
    format: Format = "int8" if codes.dtype == torch.int8 else "fp8"
    scales = _by_group(_as_floats(scales), codes.shape, scheme.block)
    return Quantised(format, codes.view(torch.uint8), scales)


def _fp4(t: Tensors, scheme: Scheme) -> Quantised:
    """NVFP4 has a scale for the whole tensor too, by which compressed-tensors divides."""
    codes, overall = t["_packed"] if "_packed" in t else t[""], t.get("_scale_2")
    if "_global_scale" in t:
        overall = 1 / t["_global_scale"].float()
    scales = _by_group(_as_floats(t["_scale"]), (*codes.shape[:-1], 2 * codes.shape[-1]), None)
    if overall is None and t["_scale"].dtype != torch.uint8:
        raise KeyError("_global_scale")
    row_scales = None if overall is None else _by_group(overall.float(), codes.shape, None)
    return Quantised("fp4", codes, scales, row_scales=row_scales)


def _gpt_oss(t: Tensors, _: Scheme) -> Quantised:
    """MXFP4, as [experts, out, in / 32, 16] bytes."""
    blocks, scales = t["_blocks"], t["_scales"]
    if {blocks.dtype, scales.dtype} != {torch.uint8} or blocks.shape != (*scales.shape, 16):
        raise ValueError("it is not MXFP4")
    return Quantised("fp4", blocks.flatten(2), _as_floats(scales))


def _packed_integers(depth: int, t: Tensors, scheme: Scheme) -> Quantised:
    """compressed-tensors' words run along `in`, but its zero points' along `out`."""
    codes = t["_packed"].view(torch.uint8)
    scales = _by_group(t["_scale"], (*codes.shape[:-1], depth), scheme.block)
    _check_order(t.get("_g_idx"))
    if codes.shape[-1] == depth:
        return Quantised("int8", codes ^ 128, scales)
    zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
    if (stored := t.get("_zero_point")) is not None and stored.dtype == torch.int32:
        zeros = _nibbles(stored.mT).mT[..., : codes.shape[-2], :]
    elif stored is not None:
        zeros = (zeros + stored).byte()
    return Quantised("int4", codes, scales, zeros)


def _qweight_shape(codes: Stored, zeros: Stored | None, scheme: Scheme) -> Shape:
    words, columns = codes.shape[-2:]
    if scheme.method == "awq":
        return 8 * columns, words
    four_bits = not zeros or zeros.shape[-1:] == (math.ceil(columns / 8),)
    return columns, words * (8 if four_bits else 4)


def _awq(t: Tensors, scheme: Scheme) -> Quantised:
    """All is transposed, and the words run along `out`."""
    codes, zeros = (
        _nibbles(t[x]).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
        for x in ("qweight", "qzeros")
    )
    scales, zeros = (_by_group(x, codes.shape, scheme.block) for x in (t["scales"].T, zeros))
    return Quantised("int4", pack_nibbles(codes.contiguous()), scales, zeros)


def _gptq(t: Tensors, scheme: Scheme) -> Quantised:
    """All is transposed, and the words run along `in`. Its first form stores zeros less one."""
    codes, zeros = t["qweight"].T.contiguous().view(torch.uint8), t["qzeros"].view(torch.uint8)
    four_bits = t["qzeros"].shape[1] == math.ceil(len(codes) / 8)
    whole = zeros[:, : len(codes) // 2 if four_bits else len(codes)]
    if not any((whole == x).all() for x in ((0x77, 0x88) if four_bits else (127, 128))):
        raise ValueError("GPTQ that is not symmetric is not supported")
    _check_order(t.get("g_idx"))
    shape = len(codes), codes.shape[1] * (2 if four_bits else 1)
    scales = _by_group(t["scales"].T, shape, scheme.block)
    if four_bits:
        return Quantised("int4", codes, scales, torch.full(scales.shape, 8, dtype=torch.uint8))
    return Quantised("int8", codes ^ 128, scales)


def _check_order(groups: Tensor | None) -> None:
    """`groups` has each column's."""
    if groups is not None and (groups.diff() < 0).any():
        raise ValueError("groups in activation order (desc_act) are not supported")


def _nibbles(words: Tensor) -> Tensor:
    return unpack_nibbles(words.contiguous().view(torch.uint8))


def _as_floats(scales: Tensor) -> Tensor:
    """bfloat16 holds 8-bit scales exactly. A plain byte is a power of two."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return scales.bfloat16() if scales.itemsize == 1 else scales


def _by_group(scales: Tensor, shape: Shape, block: tuple[int, int] | None) -> Tensor:
    """[..., out, groups], from scales for the whole matrix, its rows, its groups or its blocks."""
    *stack, rows, columns = shape
    if block and scales.shape == (
        *stack,
        math.ceil(rows / block[0]),
        math.ceil(columns / block[1]),
    ):
        firsts = torch.arange(
            0, columns, math.gcd(columns, block[1]) if columns > block[1] else columns
        )
        return scales[..., torch.arange(rows)[:, None] // block[0], firsts // block[1]]
    if scales.numel() in (math.prod(stack), math.prod(stack) * rows):
        return scales.reshape(*stack, -1, 1).expand(*stack, rows, 1)
    if scales.shape[:-1] == (*stack, rows) and columns % scales.shape[-1] == 0:
        return scales
    raise ValueError(f"its scales' shape is {tuple(scales.shape)}, and its own {tuple(shape)}")
