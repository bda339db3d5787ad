// csrc/hopper.cuh for a CPU, so that the kernels' indexing and synchronisation can be tested without a GPU.
// Each thread is a coroutine, and one block or cluster runs at a time. Shared memory starts as NaN. Copies land only
// once somebody waits for them and wgmmas run only when waited for, so a missing wait shows. It says nothing of speed,
// nor of races between kernels.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#define DEVICE inline
#define KERNEL(threads, blocks) void
#define ARGUMENT const
#define __host__
#define __device__
#define __expf expf
using std::max, std::min;

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace emulation {
using Work = std::vector<std::function<void()>>;
struct Gate { int arrived = 0, generation = 0; };
struct Warp { Gate gate; uint32_t words[32][6]; };
struct Block { uint8_t* memory; int bytes; std::map<int, Gate> gates; std::vector<Warp> warps; };
struct Thread { void* stack; int index, block, cluster_generation; bool done; Work copies, mmas, stores; std::deque<Work> groups, store_groups; };
struct BarrierState { int expected, pending, bytes, phase; Work landing; };

static std::vector<Block> blocks;
static std::vector<Thread> threads;
static std::map<void*, BarrierState> barriers;
static std::function<void()> body;
static Gate cluster_gate;
static Thread* self;
static void* scheduler;
static bool progress;
static const char* fault;

__attribute__((naked, noinline, noipa)) static void swap_stacks(void**, void*) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
static void yield() { swap_stacks(&self->stack, scheduler); }
static void start() { body(), self->done = progress = true, yield(); }
static void require(bool truth, const char* message) { if (!truth) fault = message, yield(); }
static Block& block() { return blocks[self->block]; }
static int arrive(Gate& gate, int count) {
  const int generation = gate.generation;
  progress = true;
  if (++gate.arrived == count) gate.arrived = 0, gate.generation++;
  return generation;
}
static void meet(Gate& gate, int count) { for (int seen = arrive(gate, count); gate.generation == seen;) yield(); }
// Every lane's words.
static Warp share(std::initializer_list<uint32_t> words) {
  Warp& warp = block().warps[self->index / 32];
  std::copy(words.begin(), words.end(), warp.words[self->index % 32]);
  meet(warp.gate, 32);
  const Warp seen = warp;
  meet(warp.gate, 32);
  return seen;
}
static void check_shared(const void* p, int bytes, int alignment) {
  const int64_t offset = static_cast<const uint8_t*>(p) - block().memory;
  require(offset >= 0 && offset + bytes <= block().bytes && offset % alignment == 0, "bad shared address");
}
static float from_bf16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }
static uint32_t to_bf16(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static float from_e4m3(uint8_t code) {
  return (code & 127) == 127 ? NAN : (code & 128 ? -1 : 1) * (code & 120 ? std::bit_cast<float>(((code & 127) << 20) + (120 << 23)) : (code & 7) / 512.f);
}
static uint32_t to_e4m3(float x) {
  if (x != x) return 127;
  const float size = fminf(fabsf(x), 448);
  const int exponent = size ? max(ilogbf(size), -6) : -6;
  return (signbit(x) ? 128 : 0) + (exponent + 6) * 8 + int(rintf(ldexpf(size, 3 - exponent)));
}
static void decode(const void* from, int bytes, bool fp8, float* to) {
  for (int i = 0; i < bytes / (fp8 ? 1 : 2); i++) to[i] = fp8 ? from_e4m3(((uint8_t*)from)[i]) : from_bf16(((uint16_t*)from)[i]);
}
// The 32 bytes of one row of a wgmma operand in shared memory.
static void read_row(uint64_t descriptor, int row, bool fp8, float* to) {
  const int start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  for (int chunk = 0; chunk < 2; chunk++) {
    int address = start + row / 8 * stride + (descriptor >> 62 ? row % 8 * 128 + chunk * 16 : row % 8 * 16 + chunk * leading);
    if (descriptor >> 62) address ^= (address >> 7 & 7) << 4;
    check_shared(block().memory + address, 16, 16);
    decode(block().memory + address, 16, fp8, to + chunk * (fp8 ? 16 : 8));
  }
}
// The 16 values of one column of an operand whose rows lie along the memory, 64 values to a swizzled row.
static void read_column(uint64_t descriptor, int n, float* to) {
  const int start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  for (int k = 0; k < 16; k++) {
    int address = start + n / 64 * leading + k / 8 * stride + k % 8 * 128 + n % 64 * 2;
    address ^= (address >> 7 & 7) << 4;
    check_shared(block().memory + address, 2, 2);
    decode(block().memory + address, 2, false, to + k);
  }
}
static void read_registers(const Warp& warp, int half, bool fp8, float* to) {
  for (int i = 0; i < 8; i++) decode(&warp.words[self->index % 32 / 4 * 4 + i % 4][i / 4 * 2 + half], 4, fp8, to + i * (fp8 ? 4 : 2));
}
}  // namespace emulation
namespace e = emulation;

inline float __uint_as_float(uint32_t x) { return std::bit_cast<float>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __ffs(unsigned x) { return x ? std::countr_zero(x) + 1 : 0; }
template <class T> T atomicAdd(T* p, T x) { return (*p += x) - x; }
template <class T> T __shfl_sync(unsigned, T x, int lane) { return std::bit_cast<T>(e::share({std::bit_cast<uint32_t>(x)}).words[lane][0]); }
template <class T> T __shfl_xor_sync(unsigned mask, T x, int bits) { return __shfl_sync(mask, x, threadIdx.x % 32 ^ bits); }
inline int __shfl_up_sync(unsigned mask, int x, int by) { return __shfl_sync(mask, x, max(int(threadIdx.x % 32) - by, 0)); }
inline int __reduce_add_sync(unsigned, int x) {
  int sum = 0;
  const e::Warp warp = e::share({uint32_t(x)});
  for (auto& words : warp.words) sum += words[0];
  return sum;
}
inline unsigned __ballot_sync(unsigned mask, bool x) { return __reduce_add_sync(mask, unsigned(x) << threadIdx.x % 32); }
inline void __syncwarp() { e::meet(e::block().warps[threadIdx.x / 32].gate, 32); }
inline void sync_threads(int name, int count) { e::meet(e::block().gates[name], count); }
inline void arrive_threads(int name, int count) { e::arrive(e::block().gates[name], count); }
inline void __syncthreads() { sync_threads(0, e::block().warps.size() * 32); }

inline uint8_t* shared_memory() { return e::block().memory; }
inline uint32_t shared_address(const void* p) { return static_cast<const uint8_t*>(p) - shared_memory(); }
inline void allow_next_kernel() {}
inline void await_previous_kernel() {}
inline bool first_lane() { return threadIdx.x % 32 == 0; }
inline int draw_ticket(int* counter) { return (*counter)++; }
inline void cluster_arrive() { e::self->cluster_generation = e::arrive(e::cluster_gate, e::threads.size()); }
inline void cluster_wait() { while (e::cluster_gate.generation == e::self->cluster_generation) e::yield(); }
inline void store_in_block(int rank, float* p, float value) { memcpy(e::blocks[rank].memory + shared_address(p), &value, 4); }
template <int> void release_registers() {}
template <int> void claim_registers() {}
inline void fence_for_async() {}

struct Barrier {
  uint64_t unused;
  void init(int arrivals) { e::barriers[this] = {arrivals, arrivals, 0, 0}; }
  void change(int arrivals, int bytes) {
    auto& state = e::barriers.at(this);
    state.pending -= arrivals, state.bytes += bytes, e::progress = true;
    e::require(state.pending >= 0, "too many arrivals");
    if (!state.pending && !state.bytes) state.pending = state.expected, state.phase ^= 1;
  }
  void arrive() { change(1, 0); }
  void arrive_and_expect(int bytes) { change(1, bytes); }
  void arrive_after_copies() {
    e::barriers.at(this).landing.push_back([this, copies = std::move(e::self->copies)] {
      for (auto& copy : copies) copy();
      arrive();
    });
    e::self->copies.clear(), e::progress = true;
  }
  void wait(int parity) {
    for (auto& state = e::barriers.at(this); state.phase == parity; e::yield()) {
      for (auto& land : state.landing) land();
      state.landing.clear();
    }
  }
};

inline uint64_t cache_policy(bool) { return 0; }
inline void copy_bulk(void* to, const void* from, int bytes, Barrier* done, uint64_t) {
  e::check_shared(to, bytes, 16), e::require((uintptr_t(from) | bytes) % 16 == 0, "unaligned bulk copy");
  memset(to, 255, bytes);
  e::barriers.at(done).landing.push_back([=] { memcpy(to, from, bytes), done->change(0, -bytes); });
}
inline void prefetch_bulk(const void* from, int bytes) { e::require(bytes > 0 && (uintptr_t(from) | bytes) % 16 == 0, "bad prefetch"); }
inline void copy_chunk(void* to, const void* from, int row, int stride, bool zeros) {
  if (row < 0) return;
  from = static_cast<const char*>(from) + int64_t(row) * stride;
  e::check_shared(to, 16, 16), e::require(uintptr_t(from) % 16 == 0, "unaligned copy");
  memset(to, 255, 16);
  e::self->copies.push_back([=] { zeros ? memset(to, 0, 16) : memcpy(to, from, 16); });
}
inline void copy_word(void* to, const void* from) { memset(to, 255, 4), e::self->copies.push_back([=] { memcpy(to, from, 4); }); }

inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  for (int i = 0; i < 4; i++) sum += (a >> 8 * i & 255) * (b >> 8 * i & 255);
  return sum;
}
inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; i++) {
    const int8_t byte = (uint64_t(high) << 32 | low) >> (selectors >> 4 * i & 7) * 8;
    result |= uint32_t(uint8_t(selectors >> 4 * i & 8 ? byte >> 7 : byte)) << 8 * i;  // the top bit asks for its sign
  }
  return result;
}
inline uint32_t and_or(uint32_t bits, uint32_t mask, uint32_t rest) { return (bits & mask) | rest; }
inline uint32_t pack_bf16(float low, float high) { return e::to_bf16(low) | e::to_bf16(high) << 16; }
inline uint32_t pack_e4m3(float low, float high) { return e::to_e4m3(low) | e::to_e4m3(high) << 8; }
template <int HALF> uint32_t scale_pair(uint32_t pair, uint32_t scales) {
  const double scale = e::from_bf16(scales >> 16 * HALF);
  return pack_bf16(e::from_bf16(pair) * scale, e::from_bf16(pair >> 16) * scale);
}
inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float min_or_nan(float a, float b) { return b < a ? b : a; }

inline void load_matrices(uint32_t (&r)[4], const void* row) {
  e::check_shared(row, 16, 16);
  const e::Warp warp = e::share({shared_address(row)});
  for (int i = 0; i < 4; i++) memcpy(r + i, shared_memory() + warp.words[8 * i + threadIdx.x % 32 / 4][0] + threadIdx.x % 4 * 4, 4);
}
inline void store_matrices(void* row, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3) {
  e::check_shared(row, 16, 16);
  const uint32_t r[] = {r0, r1, r2, r3};
  const e::Warp warp = e::share({shared_address(row)});
  for (int i = 0; i < 4; i++) memcpy(shared_memory() + warp.words[8 * i + threadIdx.x % 32 / 4][0] + threadIdx.x % 4 * 4, r + i, 4);
}
inline void warp_mma(float* d, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  const e::Warp warp = e::share({a0, a1, a2, a3, b0, b1});
  for (int i = 0; i < 4; i++) {
    float a[16], b[16];
    e::read_registers(warp, i / 2, false, a);
    for (int k = 0; k < 8; k++) e::decode(&warp.words[(threadIdx.x % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4], 4, false, b + 2 * k);
    for (int k = 0; k < 16; k++) d[i] += a[k] * b[k];
  }
}

inline void mma_begin() {}
inline void mma_commit() { e::self->groups.push_back(std::move(e::self->mmas)), e::self->mmas.clear(); }
template <int PENDING> void mma_wait() {
  for (auto& groups = e::self->groups; groups.size() > PENDING; groups.pop_front()) {
    for (auto& mma : groups.front()) mma();
  }
}
template <class T> void pin(T&) {}

namespace emulation {
static void wgmma(int n, bool fp8, bool by_rows, float* d, uint64_t descriptor, const uint32_t* registers, uint64_t b, int keep) {
  self->mmas.push_back([=] {
    float rows[2][32], column[32];
    if (registers) {
      const Warp warp = share({registers[0], registers[1], registers[2], registers[3]});
      for (int half : {0, 1}) read_registers(warp, half, fp8, rows[half]);
    } else {
      for (int half : {0, 1}) read_row(descriptor, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half, fp8, rows[half]);
    }
    for (int j = 0; j < n / 4; j++) {
      const int index = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
      by_rows ? read_column(b, index, column) : read_row(b, index, fp8, column);
      for (int half : {0, 1}) {
        float& sum = d[j / 2 * 4 + half * 2 + j % 2];
        if (!keep) sum = 0;
        for (int k = 0; k < (fp8 ? 32 : 16); k++) sum += rows[half][k] * column[k];
      }
    }
  });
}
}  // namespace emulation

template <int N, bool FP8, bool BY_ROWS = false> struct Mma {
  static void run(float* d, uint64_t a, uint64_t b, int keep) { e::wgmma(N, FP8, BY_ROWS, d, a, nullptr, b, keep); }
  static void run(float* d, const uint32_t* a, uint64_t b, int keep) { e::wgmma(N, FP8, BY_ROWS, d, 0, a, b, keep); }
};

struct Grid { int blocks, threads, shared_bytes = 0, cluster = 1; };

template <class Argument> const char* ready(void (*)(Argument), int) { return nullptr; }

int emulated_blocks = 0;  // of all launches so far

template <class Argument> const char* launch(void (*kernel)(Argument), Grid grid, void*, const Argument& argument) {
  constexpr int STACK = 32 << 10;
  alignas(1024) static uint8_t memory[8][228 << 10], stacks[4096][STACK];
  if (grid.blocks <= 0 || grid.blocks % grid.cluster || grid.shared_bytes > 227 << 10) return "invalid launch";
  e::body = [&] { kernel(argument); };
  e::fault = nullptr, gridDim.x = grid.blocks, emulated_blocks += grid.blocks;
  for (int first = 0; first < grid.blocks; first += grid.cluster) {
    e::blocks.clear(), e::threads.clear(), e::barriers.clear(), e::cluster_gate = {};
    for (int block = 0; block < grid.cluster; block++) {
      memset(memory[block], 255, grid.shared_bytes);
      e::blocks.push_back({memory[block], grid.shared_bytes, {}, std::vector<e::Warp>(grid.threads / 32)});
      for (int index = 0; index < grid.threads; index++) {
        void** top = reinterpret_cast<void**>(stacks[e::threads.size()] + STACK) - 2;
        *top = reinterpret_cast<void*>(e::start);
        e::threads.push_back({top - 6, index, block});
      }
    }
    for (bool running = true; running;) {
      running = e::progress = false;
      for (auto& thread : e::threads) {
        if (thread.done) continue;
        e::self = &thread, threadIdx.x = thread.index, blockIdx.x = first + thread.block, running = true;
        e::swap_stacks(&e::scheduler, thread.stack);
        if (e::fault) return e::fault;
      }
      if (running && !e::progress) return "deadlock";
    }
  }
  return nullptr;
}
