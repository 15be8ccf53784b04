"""Quantizers that share no code with moefuse, each storing a matrix as one writer does.

Each takes `[out, in]`, and gives the tensors by their last names, and the weights that they mean.
"""

import torch
import torch.nn.functional as F

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _e2m1(values):
    codes = (values[..., None] - E2M1).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def _spread(scale, like, rows, columns):
    return scale[torch.arange(like.shape[0]) // rows][:, torch.arange(like.shape[1]) // columns]


def _maxima(w, rows, columns):
    return F.max_pool2d(w.abs()[None], (rows, columns), ceil_mode=True)[0].clamp(min=1e-8)


def deepseek(w, name="weight_scale_inv", powers=None):
    scale = _maxima(w, 128, 128) / 448
    scale = scale if powers is None else scale.log2().ceil().exp2()
    data = (w / _spread(scale, w, 128, 128)).to(E4M3)
    return {"weight": data, name: scale.to(powers or scale.dtype)}, data.float() * _spread(scale, w, 128, 128)


def deepseek_v4(w):
    return deepseek(w, "scale", E8M0)


def deepseek_v4_fp4(w):
    scale = (_maxima(w, 1, 32) / 6).log2().ceil().exp2()
    data, values = _e2m1(w / _spread(scale, w, 1, 32))
    return {"weight": data.view(torch.int8), "scale": scale.to(E8M0)}, values * _spread(scale, w, 1, 32)


def compressed_mxfp4(w):
    parts, meant = deepseek_v4_fp4(w)
    return {"weight_packed": parts["weight"].view(torch.uint8), "weight_scale": parts["scale"].view(torch.uint8)}, meant


def modelopt_nvfp4(w):
    outer = w.abs().max() / (6 * 448)
    scale = (_maxima(w, 1, 16) / 6 / outer).to(E4M3)
    steps = _spread(scale.float() * outer, w, 1, 16)
    data, values = _e2m1(w / steps)
    return {
        "weight": data,
        "weight_scale": scale,
        "weight_scale_2": outer,
        "input_scale": torch.rand(()),
    }, values * steps


def modelopt_fp8(w):
    scale = w.abs().max() / 448
    data = (w / scale).to(E4M3)
    return {"weight": data, "weight_scale": scale, "input_scale": torch.rand(())}, data.float() * scale


def _words(codes, order=range(8)):
    fields = codes.long().unflatten(1, (-1, 8))
    return sum(fields[..., source] << 4 * place for place, source in enumerate(order)).int().contiguous()


def _int4(w, symmetric):
    """The first rows have no negative weight, so their zero points are 0."""
    w = w if symmetric else torch.cat([w[:3].abs(), w[3:]])
    groups = w.unflatten(1, (-1, 32))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scale = (torch.maximum(-low, high) / 7.5 if symmetric else (high - low) / 15).half()
    zero = torch.full_like(low, 8) if symmetric else (-low / scale).round()
    steps, offsets = _spread(scale.float(), w, 1, 32), _spread(zero, w, 1, 32)
    codes = ((w / steps).round() + offsets).clamp(0, 15)
    return codes, scale, zero.long(), (codes - offsets) * steps


def compressed_int4(w):
    codes, scale, _, meant = _int4(w, symmetric=True)
    return {"weight_packed": _words(codes), "weight_scale": scale, "weight_shape": torch.tensor(w.shape).int()}, meant


def gptq(w, zeros="fields", symmetric=False):
    """`zeros` says where one is subtracted from the zero points: in "fields", in whole "words", or "nowhere"."""
    codes, scale, zero, meant = _int4(w, symmetric)
    stored = _words((zero.T - 1) % 16) if zeros == "fields" else _words(zero.T) - 0x11111111 * (zeros == "words")
    return {"qweight": _words(codes).T, "qzeros": stored, "scales": scale.T}, meant


def awq(w):
    (codes, scale, zero, meant), order = _int4(w, symmetric=False), (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(codes.T, order), "qzeros": _words(zero.T, order), "scales": scale.T}, meant


def as_stack(write, stack):
    """Store `[E, in, out]` as ModelOpt does: as one matrix, whose parts are then cut by expert and transposed."""

    def cut(part):
        return part.unflatten(0, (len(stack), -1)).mT if part.dim() else part

    parts, meant = write(stack.mT.flatten(0, 1))
    return {name: cut(part) for name, part in parts.items()}, cut(meant)
