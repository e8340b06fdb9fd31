"""Random problems. Each is a function of one seed, so that its number is enough to run it again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from random import Random

from harness import BYTES, Shape, Source

ACTIVATIONS = ["none", "relu", "gelu", "gelu-tanh", "silu", "sigmoid", "tanh"]
LARGEST_EXTENT, MOST_ROWS = 16_384, 10_000_000
MOST_COPIES = 12
# Operands start on this many elements, as separate allocations would.
ALIGNMENT = 256


def log_uniform(random: Random, least: int, most: int) -> int:
    return int(math.exp(random.uniform(math.log(least), math.log(most + 1))))


def round_up(value: int, step: int) -> int:
    return value + -value % step


@dataclass(frozen=True)
class Place:
    """A batch of matrices in the pool of values. All numbers count elements."""

    shape: Shape
    strides: Shape
    offset: int

    def end(self) -> int:
        return (
            self.offset
            + 1
            + sum(s * (n - 1) for n, s in zip(self.shape, self.strides, strict=True))
        )


@dataclass(frozen=True)
class Storage:
    """How an operand lies: by columns or rows, with a gap after each, and off its alignment."""

    by_columns: bool = False
    gap: int = 0
    shift: int = 0

    def place(self, shape: Shape, start: int) -> Place:
        _, rows, columns = shape
        lines, length = (columns, rows) if self.by_columns else (rows, columns)
        step = length + self.gap
        strides = (lines * step, 1, step) if self.by_columns else (lines * step, step, 1)
        return Place(shape, strides, round_up(start, ALIGNMENT) + self.shift)

    def __str__(self) -> str:
        return (
            "T" * self.by_columns + f"+{self.gap}" * bool(self.gap) + f"@{self.shift}" * self.shift
        )


@dataclass(frozen=True)
class Operands:
    """Where a product's operands lie. Calls take turns with the copies of the weights."""

    x: Place
    weights: list[Place]
    gating: list[Place]
    bias: Place | None
    c: Place | None
    residual: Place | None
    out: Place
    activation: str


@dataclass(frozen=True)
class Product:
    """x[B, M, K] times the transpose of w[B or 1, N, K]."""

    dtype: str
    form: str
    extents: Shape
    batches: int
    shared_weights: bool
    # Of x, w and the output.
    storage: tuple[Storage, Storage, Storage]
    activation: str
    terms: tuple[str, ...]

    def flops(self) -> int:
        return 2 * self.batches * math.prod(self.extents) * (1 + ("gated" in self.terms))

    def operands(self, calls: int, pool_bytes: int) -> Operands | None:
        """With up to one copy of the weights for each call. None if the pool is too small."""
        (m, n, k), end = self.extents, 0

        def take(storage: Storage, *shape: int) -> Place:
            nonlocal end
            place = storage.place((shape[0], shape[1], shape[2]), end)
            end = place.end()
            return place

        x, w, y = self.storage
        first = take(x, self.batches, m, k)
        bias = take(Storage(), 1, 1, n) if "bias" in self.terms else None
        c, residual = (
            take(y, self.batches, m, n) if term in self.terms else None
            for term in ("c", "residual")
        )
        room, out = pool_bytes // BYTES[self.dtype], y.place((self.batches, m, n), 0)
        weights: list[Place] = []
        gating: list[Place] = []
        for _ in range(min(calls, MOST_COPIES)):
            shape = 1 if self.shared_weights else self.batches, n, k
            copy = [take(w, *shape) for _ in range(1 + ("gated" in self.terms))]
            if end <= room:
                weights, gating = weights + copy[:1], gating + copy[1:]
        if not weights or out.end() > room:
            return None
        return Operands(first, weights, gating, bias, c, residual, out, self.activation)

    def neighbours(self) -> Iterator[tuple[str, "Product", float]]:
        """Packed products of like size, each with the factor that scales its time to this work."""
        m, n, k = self.extents
        above = [1 << (extent - 1).bit_length() for extent in self.extents]
        below = [1 << (extent.bit_length() - 1) for extent in self.extents]
        for rows, width, depth in [(m, round_up(n, 32), round_up(k, 32)), above, below]:
            other = replace(self, extents=(rows, width, depth), storage=(Storage(),) * 3)
            yield f"{rows}x{width}x{depth}", other, max(self.flops() / other.flops(), 1)

    def __str__(self) -> str:
        words = [self.form, self.dtype, "x".join(map(str, self.extents))]
        words += [f"{self.batches} batches" + " of x" * self.shared_weights] * (self.batches > 1)
        words += [f"{name}:{it}" for name, it in zip("xwy", self.storage, strict=True) if str(it)]
        return " ".join(words + [*self.terms] + [self.activation] * (self.activation != "none"))


def product(random: Random, form: str) -> Product:
    # Libraries have their fast paths at round sizes, which most draws would miss.
    step = random.choice([1, 8, 64])
    m, n, k = (log_uniform(random, 1, LARGEST_EXTENT) for _ in range(3))
    extents = round_up(m, random.choice([1, step])), round_up(n, step), round_up(k, step)

    def storage(by_columns: float) -> Storage:
        gap = random.choices([0, 64, random.randint(1, 9)], [12, 1, 1])[0]
        return Storage(random.random() < by_columns, gap, int(random.random() < 0.05))

    x, w, y = storage(0.2), storage(0.4), storage(0.05)
    batches = log_uniform(random, 2, 1024) if random.random() < 0.2 else 1
    shared = form != "dense" or random.random() < 0.3
    terms: list[str] = []
    activation = "none"
    if random.random() < 0.6:
        terms = [term for term in ("bias", "residual") if random.random() < 0.5]
        terms += random.choices([[], ["c"], ["gated"]], [4, 1, 1])[0]
        activation = random.choice(ACTIVATIONS)
    layouts = x, w if form == "dense" else Storage(), y
    dtype = random.choice(list(BYTES))
    return Product(dtype, form, extents, batches, shared, layouts, activation, tuple(terms))


@dataclass(frozen=True)
class Sparse:
    """One family at one density. `sized` gives a source of so many rows, and about its products."""

    rows: int
    sized: Callable[[int], tuple[Source, float]]

    def __str__(self) -> str:
        source = self.sized(self.rows)[0]
        return "spgemm " + " ".join(f"{k}={v}" for k, v in source.items()).removeprefix("family=")


def sparse(random: Random) -> Sparse:
    family = random.choice(["stencil", "uniform", "rmat", "local", "hubs", "oblong", "names"])
    per_row, coin, axes = log_uniform(random, 1, 256), random.random() < 0.5, random.randint(1, 3)
    spread, share = log_uniform(random, 1, 64), random.random()

    def sized(rows: int) -> tuple[Source, float]:
        facts: Source = {"rows": rows, "per_row": per_row}
        products: float = rows * min(per_row, rows) ** 2
        if family == "stencil":
            facts = {"side": round(rows ** (1 / axes)), "axes": axes, "diagonals": coin}
            products = rows * (3**axes if coin else 2 * axes + 1) ** 2
        elif family == "rmat":
            scale = rows.bit_length() - 1
            facts, products = {"scale": scale, "per_row": per_row}, per_row**2 * 2.54**scale
        elif family == "local":
            facts |= {"width": per_row * spread, "blocks": coin}
        elif family == "hubs":
            per_hub = int(rows**share)
            facts = {"shape": [rows, rows], "per_row": 2, "hubs": spread}
            facts["density"] = per_hub / rows
            products = (2 * rows + spread * per_hub) ** 2 / rows + spread * rows
        elif family == "oblong":
            columns = int(MOST_ROWS**share) + 1
            facts = {"shape": [rows, columns], "per_row": per_row}
            entries = rows * min(per_row, columns)
            products = entries**2 / columns + entries + columns
        elif family == "names":
            facts, products = {"count": rows}, 0.4 * rows**2
        # A row costs about as much to make and to move as this many products.
        return {"family": family, **facts}, products + 4 * rows * (family == "stencil" or per_row)

    return Sparse(log_uniform(random, 10, MOST_ROWS), sized)


KINDS = {"dense": 12, "prepacked": 1, "sparse24": 5, "spgemm": 3}


def draw(seed: int) -> tuple[str, Product | Sparse]:
    random = Random(seed)
    kind = random.choices(list(KINDS), list(KINDS.values()))[0]
    return kind, sparse(random) if kind == "spgemm" else product(random, kind)
