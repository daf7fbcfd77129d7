"""The kernel that `scaled_dot_product_attention` would choose on a recent GPU."""

import torch
from torch.nn import functional

_FLASH_MAX_WIDTH = 256
_ALIGNMENT_BYTES = 16


def attention_as_on_cuda(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    operands = (query, key, value)
    fusable = all(t.dim() == 4 and t.stride(-1) == 1 and len(t) == len(query) for t in operands)
    if fusable and query.shape[-1] == key.shape[-1] and key.shape[:3] == value.shape[:3]:
        width = query.shape[-1]
        half = query.element_size() == 2
        if half and attn_mask is None and width == value.shape[-1] <= _FLASH_MAX_WIDTH:
            return _flash(query, key, value, dropout_p, is_causal)
        aligned = all(t.shape[-1] * t.element_size() % _ALIGNMENT_BYTES == 0 for t in operands)
        readable = attn_mask is None or attn_mask.stride(-1) == 1
        if aligned and readable and query.shape[1] == key.shape[1]:
            return _efficient(query, key, value, attn_mask, dropout_p, is_causal)
    # On tensors without data this is the unfused form, which CUDA falls back on too.
    return functional.scaled_dot_product_attention(
        *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _flash(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout_p: float, causal: bool
) -> torch.Tensor:
    operands = [_aligned(tensor) for tensor in (query, key, value)]
    kernel = torch.ops.aten._scaled_dot_product_flash_attention
    output: torch.Tensor = kernel(*operands, dropout_p, causal)[0]
    return output[..., : value.shape[-1]]


def _efficient(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    causal: bool,
) -> torch.Tensor:
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), float("-inf"))
        mask = _aligned(mask)[..., : mask.shape[-1]].expand(*query.shape[:3], key.shape[2])
    for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    output: torch.Tensor = kernel(query, key, value, mask, for_backward, dropout_p, causal)[0]
    return output


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    padding = -tensor.shape[-1] % 8
    return functional.pad(tensor, (0, padding)) if padding else tensor
