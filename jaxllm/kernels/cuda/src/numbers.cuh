// What every kernel starts from: its arguments, number formats and wide loads.
//
// A kernel is a struct. Its fields are the arguments, and those that Python does not name are zero
// at compile time. `run` is the work of one thread, given the block's `Shared` memory.
#pragma once

#include "device.cuh"

using Word = unsigned long long;
using Size = long long;

template <int Threads, int Resident = 1>
struct Launched {
  static constexpr int kThreads = Threads, kResident = Resident;  // blocks that one core must fit
  struct Shared {};
};

template <class T>
DEVICE void set(T*& field, Word word) { field = reinterpret_cast<T*>(word); }
DEVICE void set(int& field, Word word) { field = int(word); }
DEVICE void set(Size& field, Word word) { field = Size(word); }
DEVICE void set(float& field, Word word) { field = __uint_as_float(unsigned(word)); }

constexpr unsigned kWarp = ~0u;  // the mask of all its lanes
#define INF __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000)

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE constexpr int ceil_div(int n, int step) { return (n + step - 1) / step; }
DEVICE constexpr int lesser(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int greater(int a, int b) { return a > b ? a : b; }

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

struct F16 { unsigned short bits; };
struct BF16 { unsigned short bits; };

DEVICE float widen(float x) { return x; }
DEVICE float widen(signed char x) { return x; }
DEVICE float widen(F16 x) { return widen_f16(x.bits); }
DEVICE float widen(BF16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

template <class T>
DEVICE unsigned round_pair(float low, float high) {
  return kSame<T, BF16> ? round_to_bf16(low, high) : round_to_f16(low, high);
}

template <class T>
DEVICE T round_to(float x) {
  if constexpr (kSame<T, float>) return x;
  else return T{(unsigned short)round_pair<T>(x, 0.f)};
}

// N neighbours, moved by as few instructions as their alignment allows.
template <class T, int N, int Alignment = (sizeof(T) * N < 16 ? sizeof(T) * N : 16)>
struct alignas(Alignment) Pack {
  T at[N];
  DEVICE T& operator[](int i) { return at[i]; }
  DEVICE const T& operator[](int i) const { return at[i]; }
};
using Piece = Pack<unsigned, 4>;  // 16 bytes

template <class P>
DEVICE P read(const void* from) { return *static_cast<const P*>(from); }
template <class P>
DEVICE void write(void* to, const P& value) { *static_cast<P*>(to) = value; }

// Number i of a piece that holds Ts.
template <class T>
DEVICE float number(const Piece& piece, int i) {
  if constexpr (kSame<T, float>) return __uint_as_float(piece[i]);
  const unsigned word = piece[i / 2];
  if constexpr (kSame<T, BF16>) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
  return widen_f16(i % 2 ? word >> 16 : word);
}

template <class T>
DEVICE Piece round_piece(const Pack<float, 8>& x) {
  Piece piece;
  UNROLL for (int i = 0; i < 4; ++i) piece[i] = round_pair<T>(x[2 * i], x[2 * i + 1]);
  return piece;
}

// Calls body(i) for each i below `count`, unrolled in the usual case that it is `Most`.
template <int Most, class Body>
DEVICE void up_to(int count, const Body& body) {
  if (count == Most) {
    UNROLL for (int i = 0; i < Most; ++i) body(i);
  } else if constexpr (Most > 1) {
    _Pragma("unroll 1") for (int i = 0; i < count; ++i) body(i);
  }
}
