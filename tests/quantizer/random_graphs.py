"""Seeded random networks, with forks, odd sizes, float-only ops and several outputs."""

import numpy as np

from tests.quantizer.networks import network


class _Builder:
    """Each step reads a recent tensor of shape (channels, height, width), and makes another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shapes = {"x": tuple(self.pick(sizes) for sizes in ((1, 3, 8), (5, 8), (4, 7)))}
        self.lines, self.constants = [], {}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def random(self, *shape, size=1.0):
        return self.constant((self.rng.normal(size=shape) * size).astype("f"))

    def gains(self, *shape):
        return self.constant(self.rng.uniform(0.5, 2, shape).astype("f"))

    def emit(self, call, shape):
        self.shapes[name := f"t{len(self.shapes)}"] = tuple(shape)
        self.lines.append(f"{name} = {call}")
        return name

    def conv(self, x, c, h, w):
        groups = self.pick([1, 1, c, 2 - c % 2])
        out = groups * self.pick([1, 2] if groups > 2 else [1, 4, 9])
        k, stride, gap = self.pick([1, 3]), self.pick([1, 1, 2]), self.pick([1, 1, 2])
        span = (k - 1) * gap
        pads = [before := self.pick([0, span // 2]), span // 2, span - before, span // 2]
        weights = self.random(out, c // groups, k, k, size=(c // groups * k * k) ** -0.5)
        bias = self.pick(["", f", {self.random(out, size=0.3)}"])
        attributes = f"group={groups}, strides=[{stride},1], dilations=[{gap},{gap}], pads={pads}"
        return self.emit(f"Conv<{attributes}>({x}, {weights}{bias})", (out, -(-h // stride), w))

    def conv_transpose(self, x, c, h, w):
        out, k, pad = self.pick([2, 5]), self.pick([2, 3]), self.pick([0, 1])
        weights = self.random(c, out, k, 1, size=c**-0.5)
        call = f"ConvTranspose<strides=[2,1], pads=[{pad},0,0,0]>({x}, {weights})"
        return self.emit(call, (out, 2 * h - 2 + k - pad, w))

    def fc(self, x, c, h, w):
        out = self.pick([w, 3, 6])
        y = self.emit(f"MatMul({x}, {self.random(w, out, size=w**-0.5)})", (c, h, out))
        return self.emit(f"Add({self.random(out, size=0.3)}, {y})", (c, h, out)) if self.pick([0, 1]) else y

    def activation(self, x, *shape):
        kind = self.pick(["Relu", "Relu", "HardSwish", "HardSigmoid", "LeakyRelu", "Tanh", "Clip", "Sigmoid"])
        limits = f", {self.constant(-0.5)}, {self.constant(1.5)}" if kind == "Clip" else ""
        y = self.emit(f"{kind}({x}{limits})", shape)
        return self.emit(f"Mul({x}, {y})", shape) if "Sigmoid" in kind and self.pick([0, 1]) else y

    def affine(self, x, c, h, w):
        if self.pick([0, 0, 1]):
            parameters = ", ".join(
                [self.gains(c), self.random(c, size=0.3), self.random(c, size=0.3), self.gains(c)]
            )
            return self.emit(f"BatchNormalization({x}, {parameters})", (c, h, w))
        kind, operand = self.pick(["Add", "Sub", "Mul", "Div"]), self.gains(*self.pick([(), (c, 1, 1), (w,)]))
        operands = (x, operand) if kind == "Div" or self.pick([0, 1]) else (operand, x)
        return self.emit(f"{kind}({', '.join(operands)})", (c, h, w))

    def binary(self, x, *shape):
        fitting = [name for name, other in self.shapes.items() if other in (shape, (shape[0], 1, 1))]
        return self.emit(f"{self.pick(['Add', 'Add', 'Mul'])}({self.pick(fitting)}, {x})", shape)

    def residual(self, x, c, h, w):
        y = self.emit(f"Conv({x}, {self.random(c, c, 1, 1, size=c**-0.5)})", (c, h, w))
        return self.emit(f"Add({y}, {x})", (c, h, w))

    def excite(self, x, c, h, w):
        mean = self.emit(f"GlobalAveragePool({x})", (c, 1, 1))
        y = self.emit(f"Conv({mean}, {self.random(c, c, 1, 1, size=c**-0.5)})", (c, 1, 1))
        gate = self.emit(f"{self.pick(['Sigmoid', 'HardSigmoid'])}({y})", (c, 1, 1))
        y = self.emit(f"Mul({x}, {gate})", (c, h, w))
        return self.emit(f"Add({x}, {y})", (c, h, w)) if self.pick([0, 1]) else y

    def pool(self, x, c, h, w):
        kind = self.pick(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
        return self.emit(f"{kind}kernel_shape=[3,2], strides=[2,1], pads=[1,1,1,0]>({x})", (c, -(-h // 2), w))

    def concat(self, x, c, h, w):
        other = self.pick([name for name, shape in self.shapes.items() if shape[1:] == (h, w)])
        return self.emit(f"Concat<axis=1>({x}, {other})", (c + self.shapes[other][0], h, w))

    def resize(self, x, c, h, w):
        mode, scales = self.pick(["nearest", "linear"]), self.constant([1.0, 1.0, 2.0, 1.0])
        return self.emit(f'Resize<mode="{mode}">({x}, , {scales})', (c, 2 * h, w))

    def pad(self, x, c, h, w):
        mode, pads = self.pick(["constant", "edge"]), self.constant([0, 0, 1, 0, 0, 0, 0, 2])
        return self.emit(f'Pad<mode="{mode}">({x}, {pads})', (c, h + 1, w + 2))

    def slice(self, x, *shape):
        axis, step = self.pick([0, 1, 2]), self.pick([2, -1])
        bounds = ([0], [99]) if step > 0 else ([-1], [-99])
        inputs = ", ".join(map(self.constant, (*bounds, [axis + 1], [step])))
        sizes = [-(-size // abs(step)) if at == axis else size for at, size in enumerate(shape)]
        return self.emit(f"Slice({x}, {inputs})", sizes)

    def view(self, x, c, h, w):
        if self.pick([0, 1]):
            return self.emit(f"Transpose<perm=[0,2,1,3]>({x})", (h, c, w))
        return self.emit(f"Reshape({x}, {self.constant([0, c, w, h])})", (c, w, h))

    def attend(self, x, c, h, w):
        keys = self.emit(f"Transpose<perm=[0,1,3,2]>({x})", (c, w, h))
        scores = self.emit(f"MatMul({x}, {keys})", (c, h, h))
        scaled = self.emit(f"Div({scores}, {self.constant(2.0 * w)})", (c, h, h))
        return self.emit(f"MatMul({self.emit(f'Softmax({scaled})', (c, h, h))}, {x})", (c, h, w))

    def in_float(self, x, c, h, w):
        calls = (
            f"LayerNormalization<epsilon=0.5>({x}, {self.gains(w)})",
            f"PRelu({x}, {self.gains(c, 1, 1)})",
        )
        return self.emit(self.pick(calls), (c, h, w))


def random_network(seed):
    """A model, and samples for it."""
    b = _Builder(seed)
    kinds = [b.conv, b.activation] * 3 + [b.affine, b.binary] * 2 + [
        b.conv_transpose, b.fc, b.residual, b.excite, b.pool, b.concat, b.resize, b.pad, b.slice, b.view,
        b.attend, b.in_float,
    ]  # fmt: skip
    recent = ["x"]
    for step in (
        b.conv,
        *(b.pick(kinds) for _ in range(b.pick([3, 6, 9]))),
        b.pick([b.conv, b.fc, b.affine]),
    ):
        x = b.pick([*recent[-1:] * 4, *recent[-2:]])
        recent.append(step(x, *b.shapes[x]))
    outputs = dict.fromkeys([recent[-1], b.pick([recent[-1], recent[-2], b.pick(list(b.shapes)[1:])])])

    def declared(names):
        return ", ".join(f"float[n,{','.join(map(str, b.shapes[name]))}] {name}" for name in names)

    model = network(f"({declared(['x'])}) => ({declared(outputs)})", "\n".join(b.lines), **b.constants)
    return model, b.rng.normal(size=(4, *b.shapes["x"])).astype("f")
