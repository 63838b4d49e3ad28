// All-reduce in two steps: each rank adds up one slice, and then all fetch the finished slices.
//
// With W ranks and B bytes, each receives 2 (W - 1) B / W, and they meet three times. Best for large inputs.
#include "ranges.cuh"

struct Share {
    u64 begin, end;
};

// The elements that this block of rank `owner` adds up. A block meets only its namesakes on the other ranks, so these
// are also the only elements that it may fetch from `owner`.
__device__ inline Share share_of(int owner, int ranks, u64 length) {
    const u64 shares = u64(ranks) * gridDim.x;
    const u64 each = (length + 8 * shares - 1) / (8 * shares) * 8;  // so that each starts at a multiple of 16 bytes
    const u64 begin = (u64(owner) * gridDim.x + blockIdx.x) * each;
    return {smaller(begin, length), smaller(begin + each, length)};
}

template <class T>
__device__ inline void two_shot(const Team& team, int slot, u64 epoch, void* out, const Buffers& staged, u64 length) {
    meet_peers(team, slot, epoch);  // a peer that has started this kernel has finished staging its input

    const Share mine = share_of(team.rank, team.size, length);  // no peer reads these of ours yet, so sum in place
    sum_range<T>(this_block(), staged.of[team.rank], staged, team.size, mine.begin, mine.end, 1.0);
    meet_peers(team, slot, epoch + 1);  // this block's share is now summed, on every rank

    for (int step = 0; step < team.size; step++) {
        const int owner = (team.rank + step) % team.size;  // no two ranks turn to the same peer at once
        const Share share = share_of(owner, team.size, length);
        const u64 offset = share.begin * sizeof(T), bytes = (share.end - share.begin) * sizeof(T);
        copy_range(this_block(), (char*)out + offset, (const char*)staged.of[owner] + offset, bytes);
    }
    meet_peers(team, slot, epoch + 2);  // nobody stages its next input while a peer still reads this one
}

extern "C" __global__ void __launch_bounds__(256)
    two_shot_all_reduce(const __grid_constant__ Team team, int slot, u64 epoch, void* out,
                        const __grid_constant__ Buffers staged, int dtype, u64 length) {
    WITH_DTYPE(dtype, two_shot, team, slot, epoch, out, staged, length)
}
