// The entry point of every shader: THREADS threads call `run(group)` for each group below
// `p.groups`. The host folds long grids into two dimensions.

#if IMMEDIATES
var<immediate> p: Params;
#else
@group(0) @binding(0) var<uniform> p: Params;
#end

var<private> thread: u32;
#if SUBGROUPS
var<private> subgroup: u32;
var<private> subgroups: u32;
#end

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) local_index: u32,
#if SUBGROUPS
    @builtin(subgroup_id) subgroup_index: u32,
    @builtin(num_subgroups) subgroup_count: u32,
#end
) {
    thread = local_index;
#if SUBGROUPS
    subgroup = subgroup_index;
    subgroups = subgroup_count;
#end
    let group = place.y * grid.x + place.x;
    if group < p.groups {
        run(group);
    }
}

// The index of an element under a placement: an offset, then batch, row and column strides.
fn index_of(at: vec4<u32>, batch: u32, row: u32, column: u32) -> u32 {
    return at.x + batch * at.y + row * at.z + column * at.w;
}
