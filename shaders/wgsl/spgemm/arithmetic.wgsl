// The multiply and the add of every accumulator. Giant rows add as spgemm/fixed_point does instead.

const EMPTY_SUM = Real();

fn multiply(a: Real, b: Real) -> Real {
    return a * b;
}

fn add(sum: Real, term: Real) -> Real {
    return sum + term;
}

fn multiply_add(a: Real, b: Real, sum: Real) -> Real {
    return fma(a, b, sum);
}
