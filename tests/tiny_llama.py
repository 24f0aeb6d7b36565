"""A decoder of Llama's kind with a key-value cache and random weights, under the names that exporters use."""

import numpy as np

from tests.quantizer.networks import network

HEAD = 16

_MASK = """
    length = Shape<start=1>(input_ids)
    total = Shape<start=1>(attention_mask)
    cached = Sub(total, length)
    first = Squeeze(cached)
    end = Squeeze(total)
    keys = Range(zero, end, one)
    queries = Range(first, end, one)
    column = Unsqueeze(queries, last_axis)
    causal = LessOrEqual(keys, column)
    real = Cast<to=9>(attention_mask)
    by_key = Unsqueeze(real, middle_axes)
    seen = And(causal, by_key)
    mask = Where(seen, nothing, hidden)
    x0 = Gather(table, input_ids)
"""

_LAYER = """
    a{i} = RMSNormalization(x{i}, a_gain{i})
    q{i} = MatMul(a{i}, wq{i})
    k{i} = MatMul(a{i}, wk{i})
    v{i} = MatMul(a{i}, wv{i})
    rq{i} = RotaryEmbedding<num_heads={heads}>(q{i}, cos, sin, position_ids)
    rk{i} = RotaryEmbedding<num_heads={groups}>(k{i}, cos, sin, position_ids)
    c{i}, "present.{i}.key", "present.{i}.value" = Attention<q_num_heads={heads}, kv_num_heads={groups}>(
        rq{i}, rk{i}, v{i}, mask, "past_key_values.{i}.key", "past_key_values.{i}.value")
    o{i} = MatMul(c{i}, wo{i})
    h{i} = Add(x{i}, o{i})
    m{i} = RMSNormalization(h{i}, m_gain{i})
    gate{i} = MatMul(m{i}, wgate{i})
    up{i} = MatMul(m{i}, wup{i})
    s{i} = Sigmoid(gate{i})
    silu{i} = Mul(gate{i}, s{i})
    p{i} = Mul(silu{i}, up{i})
    down{i} = MatMul(p{i}, wdown{i})
    x{next} = Add(h{i}, down{i})
"""


def tiny_llama(layers=2, width=64, vocabulary=96, batch="N", context=512, matrix=lambda *shape: shape):
    """`matrix` makes the weights of a shape. A few channels of each norm are large, as in trained models."""
    heads, groups, inner, rng = width // HEAD, width // HEAD // 2, 3 * width // 2, np.random.default_rng(2)
    angles = np.outer(np.arange(context), 100.0 ** -np.linspace(0, 1, HEAD // 2)).astype("f")
    constants = {
        "zero": 0,
        "one": 1,
        "last_axis": [-1],
        "middle_axes": [1, 2],
        "nothing": 0.0,
        "hidden": -1e30,
    }
    constants |= {"cos": np.cos(angles), "sin": np.sin(angles), "gain": np.full(width, width**-0.5, "f")}
    constants["table"] = 2 * rng.standard_normal((vocabulary, width), "f")
    body, cache = _MASK, []
    for i in range(layers):
        body += _LAYER.format(i=i, next=i + 1, heads=heads, groups=groups)
        cache += [f"{i}.key", f"{i}.value"]
        sizes = {"q": width, "k": groups * HEAD, "v": groups * HEAD, "o": width, "gate": inner, "up": inner}
        constants |= {f"w{name}{i}": matrix(width, size) for name, size in sizes.items()}
        constants[f"wdown{i}"] = matrix(inner, width)
        constants |= {f"{name}_gain{i}": np.exp(0.8 * rng.standard_normal(width, "f")) for name in "am"}
    body += f"y = RMSNormalization(x{layers}, gain) head = Transpose(table) logits = MatMul(y, head)"
    pasts, presents = (
        ", ".join(f'float[{batch}, {groups}, {length}, {HEAD}] "{side}.{name}"' for name in cache)
        for side, length in (("past_key_values", "P"), ("present", "S"))
    )
    tokens = f"int64[{batch}, T] input_ids, int64[{batch}, S] attention_mask, int64[{batch}, T] position_ids"
    signature = f"({tokens}, {pasts}) => (float[{batch}, T, {vocabulary}] logits, {presents})"
    return network(signature, body, 23, **constants)


def prompts(count=8, length=24, vocabulary=96, seed=0):
    return np.random.default_rng(seed).integers(0, vocabulary, (count, length))
