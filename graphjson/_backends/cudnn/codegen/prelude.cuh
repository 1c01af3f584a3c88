// What every generated kernel starts with. It includes no header, and no thread waits for another.

using Index = long long;
using Size = unsigned long long;
using Int8 = signed char;
using Byte = unsigned char;

#define INF __uint_as_float(0x7F800000u)
#define NOT_A_NUMBER __uint_as_float(0x7FFFFFFFu)

// Element types that C++ lacks. `largest` is the code of the largest finite number.
template <class Bits, int mantissa, int bias, unsigned largest> struct Narrow { Bits bits; };
using Half = Narrow<unsigned short, 10, 15, 0x7BFF>;
using Fp8E4M3 = Narrow<Byte, 3, 7, 0x7E>;
using Fp8E5M2 = Narrow<Byte, 2, 15, 0x7B>;
struct BFloat16 { unsigned short bits; };
struct Flag { Byte bits; };
struct Bit : Flag {};  // eight to a byte in memory, the lowest first

__device__ inline float power_of_two(int exponent) { return __uint_as_float(unsigned(127 + exponent) << 23); }

// value(x) is the number that an element holds.
template <class T> __device__ T value(T x) { return x; }
__device__ inline int value(Flag x) { return x.bits != 0; }
__device__ inline int value(Bit x) { return x.bits != 0; }
__device__ inline float value(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

template <class Bits, int mantissa, int bias, unsigned largest>
__device__ float value(Narrow<Bits, mantissa, bias, largest> x) {
  const unsigned sign = 1u << (8 * sizeof(Bits) - 1), code = x.bits & (sign - 1);
  float magnitude = __uint_as_float(code << (23 - mantissa)) * power_of_two(127 - bias);
  if (code > largest) magnitude = code % (1u << mantissa) ? NOT_A_NUMBER : INF;
  return x.bits & sign ? -magnitude : magnitude;
}

// assign(to, x) rounds to even. Integers and FP8 saturate, and NaN becomes the integer 0.
template <class S> __device__ void assign(double& to, S x) { to = double(x); }
template <class S> __device__ void assign(float& to, S x) { to = float(x); }
template <class S> __device__ void assign(Flag& to, S x) { to.bits = x != 0; }
template <class S> __device__ void assign(Bit& to, S x) { to.bits = x != 0; }

template <class T, class S> __device__ void assign(T& to, S x) {
  constexpr bool is_signed = T(-1) < T(1);
  constexpr Index high = Index(~Size(0) >> (64 - 8 * sizeof(T) + is_signed)), low = is_signed ? -high - 1 : 0;
  if constexpr (S(0.5) > S(0)) {
    to = x != x ? T(0) : x >= S(high) ? T(high) : x <= S(low) ? T(low) : T(rint(x));
  } else {
    to = Index(x) >= high ? T(high) : Index(x) <= low ? T(low) : T(x);
  }
}

template <class S> __device__ void assign(BFloat16& to, S x) {
  const unsigned bits = __float_as_uint(float(x));
  to.bits = x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class Bits, int mantissa, int bias, unsigned largest, class S>
__device__ void assign(Narrow<Bits, mantissa, bias, largest>& to, S x) {
  constexpr int dropped = 23 - mantissa;
  constexpr unsigned sign = 1u << (8 * sizeof(Bits) - 1), limit = sizeof(Bits) == 1 ? largest : largest + 1;
  const float magnitude = fabs(float(x));
  const unsigned bits = __float_as_uint(magnitude);
  const unsigned code = magnitude < power_of_two(1 - bias)
      ? unsigned(rint(magnitude * power_of_two(bias - 1 + mantissa)))
      : ((bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) - (unsigned(127 - bias) << mantissa);
  to.bits = x != x ? sign - 1 : (code < limit ? code : limit) | (__float_as_uint(float(x)) >> 31 ? sign : 0);
}

#ifdef __CUDA_ARCH__  // the same results as above, in one instruction
__device__ inline float value(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
template <class S> __device__ void assign(Half& to, S x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(float(x)));
}
#if __CUDA_ARCH__ >= 890
template <class S> __device__ void assign(Fp8E4M3& to, S x) {
  unsigned short twice;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(twice) : "f"(float(x)));
  to.bits = Byte(twice);
}
template <class S> __device__ void assign(Fp8E5M2& to, S x) {
  unsigned short twice;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(twice) : "f"(float(x)));
  to.bits = Byte(twice);
}
#endif
#endif

template <class T, class S> __device__ T convert(S x) {
  T to;
  assign(to, value(x));
  return to;
}

// One element of memory.
template <class T> __device__ T get(const T* memory, Index at) { return memory[at]; }
template <class T> __device__ void put(T* memory, Index at, T x) { memory[at] = x; }
__device__ inline Bit get(const Bit* memory, Index at) { return convert<Bit>(memory[at / 8].bits >> at % 8 & 1); }

__device__ inline void put(Bit* memory, Index at, Bit x) {  // other threads write the other bits of the word
  const Size byte = Size(memory + at / 8);
  unsigned* const word = reinterpret_cast<unsigned*>(byte - byte % 4);
  const unsigned mask = 1u << (byte % 4 * 8 + at % 8);
  x.bits ? atomicOr(word, mask) : atomicAnd(word, ~mask);
}

// Neighbouring elements that move in one access, of at most 16 bytes.
template <class T, int width> struct alignas(width * sizeof(T)) Pack { T at[width]; };
template <int width, class T> __device__ bool starts_pack(const T* at) { return Size(at) % (width * sizeof(T)) == 0; }

__device__ inline Index first_item() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline Index item_step() { return Index(gridDim.x) * blockDim.x; }
__device__ inline Index least(Index a, Index b) { return a < b ? a : b; }

// Pieces of the scalar expressions, in forms that neither overflow nor cancel.
template <class Real> __device__ Real sigmoid(Real x) { return 1 / (1 + exp(-x)); }
template <class Real> __device__ Real sigmoid_slope(Real x) { return sigmoid(x) * sigmoid(-x); }
template <class Real> __device__ Real softplus(Real x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }
template <class Real> __device__ Real normal_cdf(Real x) { return erfc(x * Real(-0.7071067811865476)) / 2; }
template <class Real> __device__ Real normal_pdf(Real x) { return Real(0.3989422804014327) * exp(x * x / -2); }

// With u as in the tanh form of GELU, (1 + tanh(u)) / 2 is sigmoid(2u). These are 2u, and x times its derivative.
template <class Real> __device__ Real gelu_logit(Real x, Real cubic = Real(0.044715)) {
  return Real(1.5957691216057308) * x * (1 + cubic * x * x);
}
template <class Real> __device__ Real gelu_logit_growth(Real x) { return gelu_logit(x, Real(3 * 0.044715)); }

template <class Real> __device__ Real relu(Real x, Real low, Real high, Real slope) {
  const Real y = x < low ? (slope == 0 ? low : low + slope * (x - low)) : x;
  return y > high ? high : y;
}
