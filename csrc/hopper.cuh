// Everything that is PTX or CUDA runtime, behind plain functions. The tests swap this one file for an emulation.
#pragma once
#include <cuda_runtime.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks) void
#define ARGUMENT const __grid_constant__

DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}
DEVICE uint32_t shared_address(const void* p) { return static_cast<uint32_t>(__cvta_generic_to_shared(p)); }

// Programmatic dependent launch: a kernel starts once every block before it has allowed that, and must wait for
// the earlier kernel before it touches what that one reads or writes.
DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// True in one thread of a converged warp, in a way that the compiler can count on.
DEVICE bool first_lane() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}
// Unlike atomicAdd, which the compiler turns into a warp's joint effort, this does not wait for its result.
DEVICE int draw_ticket(int* counter) {
  int ticket;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;" : "=r"(ticket) : "l"(counter) : "memory");
  return ticket;
}
DEVICE void sync_threads(int name, int count) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(count) : "memory"); }
// Counts towards sync_threads, without waiting.
DEVICE void arrive_threads(int name, int count) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(count) : "memory");
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void store_in_block(int rank, float* p, float value) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(p)), "r"(rank));
  asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(remote), "f"(value) : "memory");
}
template <int COUNT> DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
// Makes ordinary writes to shared memory visible to the copy engine and the tensor cores.
DEVICE void fence_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
  uint64_t state;
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;\n"
        "@!done bra again; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t once, again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(again));
  return read_once ? once : again;
}
DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier* done, uint64_t policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(done)), "l"(policy) : "memory");
}
DEVICE void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
// Sixteen bytes from `from + row * stride`, or as many zeros. A negative row copies nothing.
// The address is made in here so that the compiler does not keep one for every row in registers.
DEVICE void copy_chunk(void* to, const void* from, int row, int stride, bool zeros) {
  asm volatile("{ .reg .pred real, zeros; .reg .b64 from; setp.ge.s32 real, %2, 0; setp.ne.b32 zeros, %4, 0;\n"
               "mad.wide.u32 from, %2, %3, %1; @real cp.async.cg.shared.global.L2::256B [%0], [from], 16, zeros; }"
               ::"r"(shared_address(to)), "l"(from), "r"(row), "r"(stride), "r"(int(zeros)) : "memory");
}
DEVICE void copy_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t r;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(low), "r"(high), "r"(selectors));
  return r;
}
DEVICE uint32_t and_or(uint32_t bits, uint32_t mask, uint32_t rest) {
  uint32_t r;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(r) : "r"(bits), "r"(mask), "r"(rest));
  return r;
}
// Both bfloat16 of `pair` times one of the two in `scales`. Subnormals count.
template <int HALF> DEVICE uint32_t scale_pair(uint32_t pair, uint32_t scales) {
  uint32_t r;
  asm("{ .reg .b16 s<2>; .reg .b32 both; mov.b32 {s0, s1}, %2; mov.b32 both, {s%3, s%3}; mul.bf16x2 %0, %1, both; }"
      : "=r"(r) : "r"(pair), "r"(scales), "n"(HALF));
  return r;
}
DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
DEVICE uint32_t pack_e4m3(float low, float high) {
  uint16_t r;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low));
  return r;
}
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Four 8 x 8 matrices of 16-bit numbers. Lane l names row l % 8 of matrix l / 8.
DEVICE void load_matrices(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}
DEVICE void store_matrices(void* row, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(shared_address(row)), "r"(r0), "r"(r1), "r"(r2), "r"(r3) : "memory");
}
// One warp: 16 x 8 += 16 x 16 times 16 x 8, in bfloat16.
DEVICE void warp_mma(float* d, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Stops the compiler from moving a register's definition or use across the three calls above.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// Four warps: d[64 x N] (+)= a[64 x 32 bytes] times b[N x 32 bytes]; `a` is a descriptor or four registers.
// With BY_ROWS, which FP8 lacks, b is [16 x N] and its rows lie along the memory.
template <int N, bool FP8, bool BY_ROWS = false> struct Mma;
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EIGHT(i) FOUR(i), FOUR(i + 4)
#define WGMMA(N, TYPE, NAMES, KEEP) \
  "{ .reg .pred p; setp.ne.b32 p, %" #KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPE " {" NAMES "}, "
#define MMA_TYPE(N, FP8, BY_ROWS, TYPE, SHARED_END, REGISTER_END, KEEP, B, A0, A1, A2, A3)                 \
  template <> struct Mma<N, FP8, BY_ROWS> {                                                                \
    static DEVICE void run(float* d, uint64_t a, uint64_t b, int keep) {                                   \
      asm volatile(WGMMA(N, TYPE, NAMES##N, KEEP) "%" #A0 ", %" #B ", p, 1, 1" SHARED_END "; }"            \
                   : SUMS##N : "r"(keep), "l"(b), "l"(a));                                                 \
    }                                                                                                      \
    static DEVICE void run(float* d, const uint32_t* a, uint64_t b, int keep) {                            \
      asm volatile(WGMMA(N, TYPE, NAMES##N, KEEP) "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B         \
                   ", p, 1, 1" REGISTER_END "; }"                                                          \
                   : SUMS##N : "r"(keep), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));             \
    }                                                                                                      \
  };
#define MMA(N, ...)                                                            \
  MMA_TYPE(N, false, false, "k16.f32.bf16.bf16", ", 0, 0", ", 0", __VA_ARGS__) \
  MMA_TYPE(N, false, true, "k16.f32.bf16.bf16", ", 0, 1", ", 1", __VA_ARGS__)  \
  MMA_TYPE(N, true, false, "k32.f32.e4m3.e4m3", "", "", __VA_ARGS__)

#define NAMES8 "%0,%1,%2,%3"
#define SUMS8 FOUR(0)
MMA(8, 4, 5, 6, 7, 8, 9)
#define NAMES16 NAMES8 ",%4,%5,%6,%7"
#define SUMS16 EIGHT(0)
MMA(16, 8, 9, 10, 11, 12, 13)
#define NAMES32 NAMES16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS32 SUMS16, EIGHT(8)
MMA(32, 16, 17, 18, 19, 20, 21)
#define NAMES48 NAMES32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SUMS48 SUMS32, EIGHT(16)
MMA(48, 24, 25, 26, 27, 28, 29)
#define NAMES64 NAMES48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS64 SUMS48, EIGHT(24)
MMA(64, 32, 33, 34, 35, 36, 37)
#define NAMES80 NAMES64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SUMS80 SUMS64, EIGHT(32)
MMA(80, 40, 41, 42, 43, 44, 45)
#define NAMES96 NAMES80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS96 SUMS80, EIGHT(40)
MMA(96, 48, 49, 50, 51, 52, 53)
#define NAMES112 NAMES96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SUMS112 SUMS96, EIGHT(48)
MMA(112, 56, 57, 58, 59, 60, 61)
#define NAMES128 NAMES112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS128 SUMS112, EIGHT(56)
MMA(128, 64, 65, 66, 67, 68, 69)
#define NAMES144 NAMES128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SUMS144 SUMS128, EIGHT(64)
MMA(144, 72, 73, 74, 75, 76, 77)
#define NAMES160 NAMES144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SUMS160 SUMS144, EIGHT(72)
MMA(160, 80, 81, 82, 83, 84, 85)
#define NAMES176 NAMES160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SUMS176 SUMS160, EIGHT(80)
MMA(176, 88, 89, 90, 91, 92, 93)
#define NAMES192 NAMES176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS192 SUMS176, EIGHT(88)
MMA(192, 96, 97, 98, 99, 100, 101)
#define NAMES208 NAMES192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define SUMS208 SUMS192, EIGHT(96)
MMA(208, 104, 105, 106, 107, 108, 109)
#define NAMES224 NAMES208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define SUMS224 SUMS208, EIGHT(104)
MMA(224, 112, 113, 114, 115, 116, 117)
#define NAMES240 NAMES224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define SUMS240 SUMS224, EIGHT(112)
MMA(240, 120, 121, 122, 123, 124, 125)
#define NAMES256 NAMES240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS256 SUMS240, EIGHT(120)
MMA(256, 128, 129, 130, 131, 132, 133)

struct Grid {
  int blocks, threads, shared_bytes = 0, cluster = 1;
};

// Loads a kernel and lifts its limit on shared memory, so that no launch has to.
template <class Argument> const char* ready(void (*kernel)(Argument), int shared_bytes) {
  cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  // Kernels can share a multiprocessor only if they agree on how its memory is divided.
  if (!error) error = cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
  return error ? cudaGetErrorString(error) : nullptr;
}

template <class Argument>
const char* launch(void (*kernel)(Argument), Grid grid, void* stream, const Argument& argument) {
  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  cudaLaunchConfig_t config = {dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes),
                               cudaStream_t(stream), attributes, grid.cluster > 1 ? 2u : 1u};
  cudaError_t error = cudaLaunchKernelEx(&config, kernel, argument);
  return error ? cudaGetErrorString(error) : nullptr;
}
