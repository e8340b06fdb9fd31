// A row of 2:4 weights is a run of blocks of 256 columns: two chunks of masks, as in the exchange
// format, and then the kept values. A unit is one chunk of kept values, and stands for two dense ones.

const BLOCK_UNITS = 128u / CHUNK;
const WORD_UNITS = 16u / CHUNK;

fn unit_chunk(unit: u32) -> u32 {
    return unit + 2u * (unit / BLOCK_UNITS + 1u);
}

// The chunk and the component that hold the masks of columns 32·word and up.
fn mask_place(word: u32) -> vec2<u32> {
    return vec2(word / 8u * (BLOCK_UNITS + 2u) + word / 4u % 2u, word % 4u);
}

// The masks of one unit, in the low bits.
fn unit_masks(word: u32, unit: u32) -> u32 {
    return word >> (unit % WORD_UNITS * 2u * CHUNK);
}

// Where a group's two kept values go, for elements or halves of elements that fill a word.
fn spread(first: u32, second: u32, mask: u32) -> vec4<u32> {
    let kept = (vec4(mask) & vec4(1u, 2u, 4u, 8u)) != vec4(0u);
    let values = vec4(first, select(first, second, kept.x), select(second, first, kept.w), second);
    return select(vec4(0u), values, kept);
}

#if HALF
fn spread_pair(pair: u32, mask: u32) -> vec2<u32> {
    let kept = (vec4(mask) & vec4(1u, 2u, 4u, 8u)) != vec4(0u);
    let low = select(pair << 16u, pair, kept.x);
    let high = select(pair >> 16u, pair, kept.w);
    return vec2(select(low & 0xffffu, low, kept.y), select(high & 0xffff0000u, high, kept.z));
}
#end

// The two dense chunks of a unit.
fn expand(kept: vec4<u32>, masks: u32) -> array<vec4<u32>, 2> {
#if HALF
    return array(
        vec4(spread_pair(kept.x, masks), spread_pair(kept.y, masks >> 4u)),
        vec4(spread_pair(kept.z, masks >> 8u), spread_pair(kept.w, masks >> 12u)),
    );
#elif F32
    return array(spread(kept.x, kept.y, masks), spread(kept.z, kept.w, masks >> 4u));
#else
    let low = spread(kept.x, kept.z, masks);
    let high = spread(kept.y, kept.w, masks);
    return array(vec4(low.x, high.x, low.y, high.y), vec4(low.z, high.z, low.w, high.w));
#end
}
