// Add up `count` partial results, in rank order and in at least float32. It ends a reduce-scatter.
//
// One pass reads each part once and rounds once. Adding them two at a time in bfloat16 would round every time.
#include "ranges.cuh"

extern "C" __global__ void __launch_bounds__(256)
    reduce(void* out, const __grid_constant__ Buffers parts, int count, int dtype, u64 length, double scale) {
    WITH_DTYPE(dtype, sum_range, whole_grid(), out, parts, count, 0, length, scale)
}
