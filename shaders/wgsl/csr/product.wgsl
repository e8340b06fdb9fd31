// CSR times dense. A team of threads takes a row and a strip of columns: its threads lie side by side
// along the strip, four columns each, and in lanes that take turns at the row's entries.
//
// With LONG, rows of any length cost a team about the same. Earlier dispatches, with CHUNKS, have
// summed each aligned chunk of entries inside a long row, then each chunk of those sums, and so on.
// A row adds what lies loose at either end on each level.

#include gemm/params
#include gemm/epilogue
#include csr/matrix

// The dense product's parameters serve here under other names.
fn part() -> Part { return Part(p.weights_0.x, p.m, p.weights_0.y, p.weights_0.z); }
fn x_at() -> vec4<u32> { return p.a; }
fn first_x_row() -> u32 { return p.weights_1.x; }
fn x_rows() -> u32 { return p.weights_1.y; }
// With CHUNKS, the level that is summed.
fn summed_level() -> u32 { return p.weights_1.z; }
// With PARTIAL, whether other windows of the entries or of x have left sums to add to.
fn continues() -> bool { return p.weights_1.w != 0u; }
fn strip_bits() -> u32 { return p.tiles_n; }
fn lane_bits() -> u32 { return p.tiles_m; }
fn radix_bits() -> u32 { return p.split_chunks; }

@group(0) @binding(3) var<storage, read> values: array<Word>;

#if X_QUADS
#if HALF
@group(0) @binding(7) var<storage, read> x: array<vec2<u32>>;
#else
@group(0) @binding(7) var<storage, read> x: array<vec4<Real>>;
#end

fn read_x(row: u32, column: u32) -> vec4<Real> {
    let quad = x[x_at().x + row * x_at().z + column / 4u];
#if HALF
    return vec4(widen_pair(quad.x), widen_pair(quad.y));
#else
    return quad;
#end
}
#else
@group(0) @binding(7) var<storage, read> x: array<Word>;

fn x_element(row: u32, column: u32) -> Real {
    let index = index_of(x_at(), 0u, row, min(column, p.n - 1u));
    return element_of(x[index / PER_WORD], index);
}

fn read_x(row: u32, column: u32) -> vec4<Real> {
    var quad = vec4<Real>();
#for i in X_COLUMNS
    quad[$i] = x_element(row, column + $i);
#end
    return quad;
}
#end

fn products(range: vec2<u32>, lane: u32, column: u32) -> vec4<Real> {
    var sum = vec4<Real>();
    for (var entry = range.x + lane; entry < range.y; entry += 1u << lane_bits()) {
        let row = columns[entry] - first_x_row();
        let value = element_of(values[entry / PER_WORD], entry);
        if row < x_rows() {
            sum = fma(vec4(value), read_x(row, column), sum);
        }
    }
    return sum;
}

#if LONG
// Level after level, from 1.
@group(0) @binding(9) var<storage, read_write> chunk_sums: array<vec4<Real>>;

fn chunks_on(level: u32) -> u32 {
    return part().entries >> (level * radix_bits());
}

fn chunk_index(level: u32, chunk: u32, column: u32) -> u32 {
    var index = chunk;
    for (var below = 1u; below < level; below++) {
        index += chunks_on(below);
    }
    return index * ((p.n + 3u) / 4u) + column / 4u;
}

fn sum_on(level: u32, range: vec2<u32>, lane: u32, column: u32) -> vec4<Real> {
    if level == 0u {
        return products(range, lane, column);
    }
    var sum = vec4<Real>();
    for (var chunk = range.x + lane; chunk < range.y; chunk += 1u << lane_bits()) {
        sum += chunk_sums[chunk_index(level, chunk, column)];
    }
    return sum;
}

fn is_long(range: vec2<u32>) -> bool {
    return range.y - range.x >= 2u << radix_bits();
}
#end

// One lane's share of a row, or with CHUNKS of a chunk.
fn lane_sum(item: u32, lane: u32, column: u32) -> vec4<Real> {
#if CHUNKS
    let range = vec2(item, item + 1u) << vec2(radix_bits());
    if summed_level() == 0u {
        if !holds(range.x) {
            return vec4<Real>();
        }
        let row = row_of(range.x);
        let whole = vec2(start_of(row), start_of(row + 1u));
        if range.y > whole.y || !is_long(whole) {
            return vec4<Real>();
        }
    }
    return sum_on(summed_level(), range, lane, column);
#elif LONG
    var range = vec2(start_of(item), start_of(item + 1u));
    var sum = vec4<Real>();
    var level = 0u;
    for (; is_long(range); level++) {
        let chunks = vec2(range.x + (1u << radix_bits()) - 1u, range.y) >> vec2(radix_bits());
        let covered = chunks << vec2(radix_bits());
        sum += sum_on(level, vec2(range.x, covered.x), lane, column);
        sum += sum_on(level, vec2(covered.y, range.y), lane, column);
        range = chunks;
    }
    return sum + sum_on(level, range, lane, column);
#else
    return products(vec2(start_of(item), start_of(item + 1u)), lane, column);
#end
}

var<workgroup> lane_sums: array<vec4<Real>, THREADS>;

fn run(group: u32) {
#if CHUNKS
    let items = chunks_on(summed_level() + 1u);
#else
    let items = p.m;
#end
    let team_bits = strip_bits() + lane_bits();
    let team = group * (THREADS >> team_bits) + (thread >> team_bits);
    let item = team % items;
    let lane = extractBits(thread, strip_bits(), lane_bits());
    let column = 4u * ((team / items << strip_bits()) + extractBits(thread, 0u, strip_bits()));

    var sum = vec4<Real>();
    if column < p.n {
        sum = lane_sum(item, lane, column);
    }
    if lane_bits() > 0u {
        lane_sums[thread] = sum;
        workgroupBarrier();
    }
    if lane > 0u || column >= p.n {
        return;
    }
    for (var other = 1u; other < 1u << lane_bits(); other++) {
        sum += lane_sums[thread + (other << strip_bits())];
    }
#if CHUNKS
    chunk_sums[chunk_index(summed_level() + 1u, item, column)] = sum;
#else
#if PARTIAL
    if continues() {
        sum += partials[partial_index(0u, 0u, item, column)][0];
    }
#end
    finish(0u, 0u, item, column, Sums(sum), read_terms(0u, item, column));
#end
}
