// The PTX that only latent attention needs. Like hopper.cuh, the tests swap it for an emulation.
#pragma once
#include <attention/ptx.cuh>

// To global memory. The compiler may split a plain assignment into four stores.
DEVICE void store_chunk(void* to, uint4 x) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}
