// The four dtypes: how each is stored, and in what it is added up.
#ifndef MINITP_NUMBERS
#define MINITP_NUMBERS
#include "ptx.cuh"

enum Dtype { FLOAT64, FLOAT32, BFLOAT16, FLOAT16 };

template <class To, class From>
__device__ inline To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From), "the sizes differ");
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

template <class Native>
struct Float {
    using Sum = Native;
    Native value;
    __device__ Sum widen() const { return value; }
    __device__ static Float narrow(Sum sum) { return {sum}; }
};

struct Float16 {
    using Sum = float;
    u16 bits;
    __device__ float widen() const { return half_to_float(bits); }
    __device__ static Float16 narrow(float sum) { return {float_to_half(sum)}; }
};

// The upper half of a float32. Done with integers, because a T4 has no instruction for it.
struct BFloat16 {
    using Sum = float;
    u16 bits;
    __device__ float widen() const { return same_bits<float>(u32(bits) << 16); }
    __device__ static BFloat16 narrow(float sum) {
        if (sum != sum) return {0x7FC0};  // rounding could turn a NaN into a number
        const u32 whole = same_bits<u32>(sum);
        return {u16((whole + 0x7FFF + (whole >> 16 & 1)) >> 16)};  // to the nearest, and ties to even
    }
};

// Calls `function<T>(...)` for the T that `dtype` names. Every thread takes the same branch.
#define WITH_DTYPE(dtype, function, ...)                           \
    switch (dtype) {                                               \
        case FLOAT64: function<Float<double>>(__VA_ARGS__); break; \
        case FLOAT32: function<Float<float>>(__VA_ARGS__); break;  \
        case BFLOAT16: function<BFloat16>(__VA_ARGS__); break;     \
        case FLOAT16: function<Float16>(__VA_ARGS__); break;       \
    }

#endif
