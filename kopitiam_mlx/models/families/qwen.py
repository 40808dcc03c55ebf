"""Qwen 2 and 3. Qwen3-VL's text models are Qwen 3 with M-RoPE."""

from ..describing.layer import HEAD_NORMS, Layer
from ..describing.reader import Definition, Reader
from ..describing.rope import with_mrope_axes


def qwen2(model: Reader) -> Definition:
    """Llama, with biases on Q, K and V."""
    model.expect("expert_count", 0)
    _qwen(model)
    return Definition("qwen2")


def qwen2moe(model: Reader) -> Definition:
    """Qwen 2, with routed experts and a gated shared one."""
    model.expect("expert_weights_norm", False)
    model.positive("expert_count", int)
    _qwen(model, has_shared_expert=True)
    return Definition("qwen2_moe")


def qwen3(model: Reader) -> Definition:
    """Llama, with a norm on each head of Q and K."""
    model.expect("expert_count", 0)
    _qwen(model, head_norms=HEAD_NORMS)
    return Definition("qwen3")


def qwen3moe(model: Reader) -> Definition:
    """Qwen 3, with routed experts."""
    model.read_experts_norm()
    model.positive("expert_count", int)
    _qwen(model, head_norms=HEAD_NORMS)
    return Definition("qwen3_moe", {"decoder_sparse_step": 1, "mlp_only_layers": []})


def feed_forward(layer: Layer, has_shared_expert: bool) -> None:
    """Put the layer's experts if the model has them, and otherwise its dense block."""
    if not layer.model.has_experts():
        layer.put("mlp", layer.block())
        return
    layer.put_in("mlp", gate=layer.router_matrix(), switch_mlp=layer.experts())
    if has_shared_expert:
        gate = layer.row("ffn_gate_inp_shexp")
        layer.put_in("mlp", shared_expert=layer.block("shared"), shared_expert_gate=gate)


def _qwen(model: Reader, *, head_norms: tuple[str, str] | None = None, has_shared_expert: bool = False) -> None:
    rope = model.rope()
    if model.file.architecture.startswith("qwen3vl"):
        rope = with_mrope_axes(model, rope)
    model.ignore("attention.sliding_window")  # Like llama.cpp, we don't apply it.
    model.ends()
    for layer in model.layers():
        layer.norms()
        layer.attention(rope, head_norms=head_norms)
        feed_forward(layer, has_shared_expert)
