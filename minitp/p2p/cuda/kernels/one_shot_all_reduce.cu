// All-reduce in one step: every rank reads all of every rank's input, and adds it up for itself.
//
// With W ranks and B bytes, each receives (W - 1) B, and they meet twice. Best while latency outweighs bandwidth.
#include "ranges.cuh"

extern "C" __global__ void __launch_bounds__(256)
    one_shot_all_reduce(const __grid_constant__ Team team, int slot, u64 epoch, void* out,
                        const __grid_constant__ Buffers staged, int dtype, u64 length) {
    meet_peers(team, slot, epoch);  // a peer that has started this kernel has finished staging its input
    WITH_DTYPE(dtype, sum_range, whole_grid(), out, staged, team.size, 0, length, 1.0)
    meet_peers(team, slot, epoch + 1);  // nobody stages its next input while a peer still reads this one
}
