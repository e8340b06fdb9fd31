// A and B, whole. Without SUMS only their structure is read.

@group(0) @binding(2) var<storage, read> a_columns: array<u32>;
@group(0) @binding(3) var<storage, read> b_offsets: array<vec2<u32>>;
@group(0) @binding(4) var<storage, read> b_columns: array<u32>;

#if SUMS
@group(0) @binding(5) var<storage, read> a_values: array<Word>;
@group(0) @binding(6) var<storage, read> b_values: array<Word>;
#end

#for m in a b
fn $m_value(index: u32) -> Real {
#if SUMS
    return element_of($m_values[index / PER_WORD], index);
#else
    return Real();
#end
}
#end
