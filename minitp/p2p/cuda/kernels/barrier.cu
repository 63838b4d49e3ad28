// Hold this stream until the same stream of every rank has got here. One block, with a thread for each peer.
//
// It is a signal to everyone and a wait for everyone, so it takes one trip over the link however many ranks there are.
#include "flags.cuh"

extern "C" __global__ void barrier(const __grid_constant__ Team team, int slot, u64 epoch) {
    meet_peers(team, slot, epoch);
}
