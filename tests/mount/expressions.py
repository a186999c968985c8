"""Seeded random expressions, each with the value that PyTorch gives it.

The type and shape come from plain PyTorch. The values come from PyTorch too, with 16-bit floats
kept in F32 until the end."""

import operator
import random
from dataclasses import dataclass

import torch

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CASTS = dict(zip(["f16", "bf16", "f32", "f64"], FLOATS, strict=True)) | {
    "i64": torch.int64,
    "i32": torch.int32,
    "u8": torch.uint8,
    "bool": torch.bool,
}
FAMILIES = [
    [(), (1,), (1, 1)],
    [(), (13,), (7, 13), (7, 1), (2, 1, 13), (2, 7, 1)],
    [(), (0,), (3, 0), (3, 1)],
    [(), (1031,), (67, 1031), (67, 1)],
    [(64,), (16, 64), (3, 1, 1, 64), (5, 16, 1)],
]
SPECIAL = [float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1e-7, 6e4]
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
COMPARISONS = {
    "<": torch.lt,
    "<=": torch.le,
    ">": torch.gt,
    ">=": torch.ge,
    "==": torch.eq,
    "!=": torch.ne,
}


@dataclass
class Term:
    text: str
    plain: object  # a tensor or a Python number
    wide: object


def held(dtype):
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def as_held(term, dtype):
    if isinstance(term.wide, torch.Tensor):
        return term.wide.to(held(dtype))
    return torch.tensor(term.wide, dtype=torch.float64).to(held(dtype))


def sample(shape, dtype, generator):
    if dtype in INTEGERS:
        low = {torch.bool: 0, torch.uint8: 0}.get(dtype, -120)
        high = 2 if dtype == torch.bool else 120
        return torch.randint(low, high, shape, generator=generator).to(dtype)
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * 4
    special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape, generator=generator)]
    return torch.where(torch.rand(shape, generator=generator) < 0.1, special, values).to(dtype)


class Expressions:
    def __init__(self, seed):
        self.random = random.Random(seed)
        generator = torch.Generator().manual_seed(seed)
        self.families = [
            {
                f"t{family}.{number}.{str(dtype)[6:]}": sample(shape, dtype, generator)
                for number, shape in enumerate(shapes)
                for dtype in INTEGERS + FLOATS
            }
            for family, shapes in enumerate(FAMILIES)
        ]
        self.tensors = {name: it for family in self.families for name, it in family.items()}

    def next(self):
        """A term, and whether its value must be met bit for bit."""
        self.family = self.random.choice(self.families)
        while True:
            try:
                if self.random.random() < 0.75:
                    return self.term(self.random.randint(1, 4)), True
                return self.inexact(), False
            except (RuntimeError, NotImplementedError):
                continue  # PyTorch refuses it, as it does a difference of truths

    def term(self, depth):
        if depth == 0:
            name = self.random.choice(list(self.family))
            tensor = self.family[name]
            return Term(f"{{in:{name}}}", tensor, tensor.to(held(tensor.dtype)))
        kinds = [self.arithmetic] * 4 + [self.unary, self.extreme, self.where, self.cast]
        return self.random.choice([*kinds, self.comparison])(depth - 1)

    def operand(self, depth):
        if self.random.random() < 0.3:
            number = self.random.choice([0, 1, 2, 7, 100, 0.5, -1.25, 0.1, 3e4])
            return Term(repr(number), number, number)
        return self.term(self.random.randint(0, depth))

    def applied(self, text, function, plain, *terms):
        return Term(text, plain, function(*(as_held(term, plain.dtype) for term in terms)))

    def arithmetic(self, depth):
        sign = self.random.choice(list(OPERATORS))
        a, b = self.random.sample([self.term(depth), self.operand(depth)], 2)
        plain = OPERATORS[sign](a.plain, b.plain)
        return self.applied(f"({a.text} {sign} {b.text})", OPERATORS[sign], plain, a, b)

    def unary(self, depth):
        a, name = self.term(depth), self.random.choice(["-", "abs", "isfinite"])
        function = {"-": torch.neg, "abs": torch.abs, "isfinite": torch.isfinite}[name]
        return Term(f"{name}({a.text})", function(a.plain), function(a.wide))

    def extreme(self, depth):
        name, function = self.random.choice([("min", torch.minimum), ("max", torch.maximum)])
        a, b = self.term(depth), self.term(0)
        plain = function(a.plain, b.plain)
        if not plain.is_floating_point():
            return self.applied(f"{name}({a.text},{b.text})", function, plain, a, b)
        text = f"({name}({a.text},{b.text}) + 0)"  # of 0 and -0, PyTorch may give either
        return self.applied(text, lambda x, y: function(x, y) + 0, plain, a, b)

    def comparison(self, depth):
        sign = self.random.choice(list(COMPARISONS))
        a, b = self.term(depth), self.operand(depth)
        plain, common = COMPARISONS[sign](a.plain, b.plain), torch.result_type(a.plain, b.plain)
        sides = [as_held(term, common) for term in (a, b)]
        for place, term in enumerate((a, b)):
            if not sides[place].dim() and getattr(term.plain, "dtype", None) != common:
                sides[place] = sides[place].to(common).to(held(common))
        return Term(f"({a.text}{sign}{b.text})", plain, COMPARISONS[sign](*sides))

    def where(self, depth):
        test, a, b = self.comparison(depth), self.term(depth), self.operand(depth)
        plain = torch.where(test.plain, a.plain, b.plain)
        text = f"where({test.text}, {a.text}, {b.text})"
        return self.applied(text, lambda x, y: torch.where(test.wide, x, y), plain, a, b)

    def cast(self, depth):
        a, name = self.term(depth), self.random.choice(list(CASTS))
        dtype = CASTS[name]
        if a.plain.is_floating_point() and dtype in INTEGERS[1:]:  # else PyTorch's is undefined
            text = f"{name}(clamp(where(isfinite({a.text}), {a.text}, 0), 0, 99))"
            wide = torch.where(a.wide.isfinite(), a.wide, 0).clamp(0, 99)
            return Term(text, wide.to(dtype), wide.to(dtype))
        return Term(f"{name}({a.text})", a.plain.to(dtype), a.wide.to(dtype).to(held(dtype)))

    def inexact(self):
        name = self.random.choice(["exp", "log", "sqrt", "tanh", "fma"])
        if name != "fma":
            a, function = self.term(self.random.randint(0, 2)), getattr(torch, name)
            return self.applied(f"{name}({a.text})", function, function(a.plain), a)
        a, b, c = self.term(0), self.term(0), self.term(0)
        plain = torch.addcmul(c.plain, a.plain, b.plain)
        exact = torch.float64 if plain.is_floating_point() else plain.dtype
        term = self.applied(
            f"fma({a.text},{b.text},{c.text})",
            lambda x, y, z: x.to(exact) * y.to(exact) + z.to(exact),
            plain,
            a,
            b,
            c,
        )
        return term
