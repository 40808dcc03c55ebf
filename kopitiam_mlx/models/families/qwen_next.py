"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta rule in place of attention.

Several value heads share each key head. mlx-lm and Qwen3-Next's files group them by key head: `a0 a1 a2 b0 b1 b2`.
Qwen3.5's files interleave them: `a0 b0 a1 b1 a2 b2`.
"""

import numpy as np

from ...formats.matrix import QuantizedMatrix, joined
from ..describing.layer import HEAD_NORMS, NORMS, Layer, deinterleaved
from ..describing.parts import Built, Float32
from ..describing.reader import Definition, Reader
from ..describing.rope import with_mrope_axes
from ..modules.small import InterleavedHeads
from .qwen import feed_forward


def qwen35(model: Reader) -> Definition:
    """Qwen3.5, dense or with experts."""
    return _hybrid(model, is_interleaved=True)


def qwen3next(model: Reader) -> Definition:
    """Qwen3-Next, which runs as mlx-lm's Qwen3.5."""
    return _hybrid(model, is_interleaved=False)


def _hybrid(model: Reader, is_interleaved: bool) -> Definition:
    rope = with_mrope_axes(model, model.rope())
    attention_period = model.positive("full_attention_interval", int, 4)
    model.read_experts_norm()
    model.ends()
    for layer in model.layers():
        layer.norms(NORMS | {"post_attention_layernorm": "post_attention_norm"})
        is_recurrent = not layer.ends_period(attention_period)
        model.expect("attention.recurrent_layers", is_recurrent, layer=layer.index)
        if is_recurrent:
            _delta_net(layer, is_interleaved)
        else:
            layer.attention(rope, head_norms=HEAD_NORMS, has_query_gate=True)
        feed_forward(layer, has_shared_expert=True)
    sizes = model.recurrent_sizes()
    config = {
        "full_attention_interval": attention_period,
        "linear_num_key_heads": sizes.key_heads,
        "linear_num_value_heads": sizes.heads,
        "linear_key_head_dim": sizes.key_size,
        "linear_value_head_dim": sizes.head_size,
        "linear_conv_kernel_dim": sizes.taps,
    }
    return Definition("qwen3_5", config, model_class="TextModel", config_class="TextModelArgs")


def _delta_net(layer: Layer, is_interleaved: bool) -> None:
    heads, head_size, key_heads, key_size, taps = layer.model.recurrent_sizes()
    hidden = layer.model.hidden
    qk_width = 2 * key_heads * key_size
    value_width = heads * head_size
    channels = qk_width + value_width

    qkv, gate = layer.projections("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": value_width})
    if layer.has("ssm_ba"):
        beta, alpha = deinterleaved(layer.matrix("ssm_ba", 2 * heads, hidden), key_heads)
    else:
        beta, alpha = layer.projections("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})

    # For each of mlx-lm's value heads and channels, its index in the file.
    head_order = np.arange(heads)
    if is_interleaved:
        head_order = head_order.reshape(-1, key_heads).T.ravel()
    value_channels = np.arange(qk_width, channels).reshape(heads, head_size)
    channel_order = np.concatenate([np.arange(qk_width), value_channels[head_order].ravel()])
    convolution = layer.convolution("ssm_conv1d", channels, taps, channel_order)

    output: QuantizedMatrix | Built = layer.matrix("ssm_out", hidden, value_width)
    rotation = layer.model.rotation
    has_grouped_columns = rotation.has_grouped_heads and f"{layer.prefix}ssm_out.weight" in rotation.names
    if is_interleaved and heads > key_heads and not has_grouped_columns:
        # A quantized matrix's columns can't be reordered, so its input is.
        output = Built(InterleavedHeads, (output, key_heads, head_size))

    layer.put_in(
        "linear_attn",
        in_proj_qkv=_with_heads_in_order(qkv, head_order, first_row=qk_width),
        in_proj_z=_with_heads_in_order(gate, head_order),
        in_proj_b=_with_heads_in_order(beta, head_order),
        in_proj_a=_with_heads_in_order(alpha, head_order),
        conv1d=convolution,
        A_log=Float32(layer.decay_rates(heads)[head_order]),
        dt_bias=Float32(layer.vector("ssm_dt.bias", heads)[head_order]),
        out_proj=output,
    )
    layer.put("linear_attn.norm.weight", layer.vector("ssm_norm.weight", head_size))
    layer.add_recurrent_cache(channels, taps, state_shape=(heads, head_size, key_size), scalars_per_head=2)


def _with_heads_in_order(matrix: QuantizedMatrix, head_order: np.ndarray, first_row: int = 0) -> QuantizedMatrix:
    """Reorder the rows from `first_row` on, which are shared equally among the value heads."""
    rows_by_head = matrix.rows(first_row, matrix.shape[0]).split(len(head_order))
    reordered = [rows_by_head[head] for head in head_order]
    return joined([matrix.rows(0, first_row), *reordered])
