// Moves spans between tensors of any float dtype and padded arrays of Real. Narrowing rounds to
// the nearest, ties to even.
#pragma once

#include "simd/vec.h"

namespace lf::LF_TARGET {

namespace detail {

template <class To, class From>
LF_INLINE To pun(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

using Half = std::uint16_t;
constexpr int kFloats = kBytes / 4;
typedef float Floats __attribute__((vector_size(kBytes)));
typedef std::uint32_t Words __attribute__((vector_size(kBytes)));
typedef Half Halves __attribute__((vector_size(kBytes / 2)));

struct Bfloat16 {
  static LF_INLINE Floats widen(Halves h) {
#if defined(__AVX512F__)
    return Floats(Words(_mm512_cvtepu16_epi32(__m256i(h))) << 16);
#elif defined(__AVX2__)
    return Floats(Words(_mm256_cvtepu16_epi32(__m128i(h))) << 16);
#else
    return Floats(__builtin_convertvector(h, Words) << 16);
#endif
  }

  static LF_INLINE Halves narrow(Floats f) {
    const Words bits = Words(f), rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return __builtin_convertvector(f == f ? rounded : Words{} + 0x7fc0, Halves);
  }
};

struct Float16 {
#if defined(__AVX512F__)
  static LF_INLINE Floats widen(Halves h) { return _mm512_cvtph_ps(__m256i(h)); }
  static LF_INLINE Halves narrow(Floats f) { return Halves(_mm512_cvtps_ph(f, 0)); }
#elif defined(__AVX2__)
  static LF_INLINE Floats widen(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
  static LF_INLINE Halves narrow(Floats f) { return Halves(_mm256_cvtps_ph(f, 0)); }
#else
  // A subnormal half counts steps of 2^-24, which is also the last bit of a float near 0.5.
  static constexpr std::uint32_t kOneHalf = 0x3f000000, kRebias = (127 - 15) << 23;

  static LF_INLINE Floats widen(Halves h) {
    const Words bits = __builtin_convertvector(h, Words), size = bits & 0x7fff;
    const Words small = Words(Floats(size + kOneHalf) - 0.5f), normal = (size << 13) + kRebias;
    const Words wide = size < 0x400 ? small : size < 0x7c00 ? normal : normal + kRebias;
    return Floats(wide | (bits & 0x8000) << 16);
  }

  static LF_INLINE Halves narrow(Floats f) {
    const Words size = Words(f) & 0x7fffffff;
    const Words small = Words(Floats(size) + 0.5f) - kOneHalf;
    const Words normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    const Words special = f == f ? Words{} + 0x7c00 : Words{} + 0x7e00;
    const Words half = size < 0x38800000 ? small : size < 0x47800000 ? normal : special;
    return __builtin_convertvector(half | ((Words(f) >> 16) & 0x8000), Halves);
  }
#endif
};

// The first n ≤ kFloats halves; the other lanes are 0.
LF_INLINE Halves load_halves(const Half* from, Index n) {
#if defined(__AVX512F__)
  return Halves(_mm256_maskz_loadu_epi16((1u << n) - 1, from));
#else
  Halves h = {};
  __builtin_memcpy(&h, from, n * sizeof(Half));
  return h;
#endif
}

LF_INLINE void store_halves(Half* to, Index n, Halves h) {
#if defined(__AVX512F__)
  _mm256_mask_storeu_epi16(to, (1u << n) - 1, __m256i(h));
#else
  __builtin_memcpy(to, &h, n * sizeof(Half));
#endif
}

// How one dtype reads and writes the first n ≤ kLanes lanes of a vector.
template <class Format>
struct HalfCodec {
  using Element = Half;

  static LF_INLINE Vec read(const Half* from, Index n) {
    const Floats wide = Format::widen(load_halves(from, n));
    if constexpr (kSingle) return pun<Vec>(wide);
    Vec v = {};
    for (int i = 0; i < kLanes; ++i) v[i] = wide[i];
    return v;
  }

  static LF_INLINE void write(Half* to, Index n, Vec v) {
    Floats wide = pun<Floats>(v);
    if constexpr (!kSingle) {
      for (int i = 0; i < kLanes; ++i) wide[i] = v[i];
    }
    store_halves(to, n, Format::narrow(wide));
  }
};

template <class T>
struct FloatCodec {
  using Element = T;

  static LF_INLINE Vec read(const T* from, Index n) {
    if constexpr (std::is_same_v<T, Real>) {
      if (n == kLanes) return load(from);
#if defined(__AVX512F__)
      return LF_X86_OP(maskz_loadu)((1u << n) - 1, from);
#endif
    }
    Vec v = {};
    for (Index i = 0; i < n; ++i) v[i] = from[i];
    return v;
  }

  static LF_INLINE void write(T* to, Index n, Vec v) {
    if constexpr (std::is_same_v<T, Real>) {
      if (n == kLanes) return store(to, v);
#if defined(__AVX512F__)
      return LF_X86_OP(mask_storeu)(to, (1u << n) - 1, v);
#endif
    }
    for (Index i = 0; i < n; ++i) to[i] = v[i];
  }
};

template <class Body>
LF_INLINE void with_codec(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(FloatCodec<float>{});
    case Dtype::kFloat64:
      return body(FloatCodec<double>{});
    case Dtype::kBfloat16:
      return body(HalfCodec<Bfloat16>{});
    case Dtype::kFloat16:
      return body(HalfCodec<Float16>{});
  }
}

// It may lie outside the tensor, which a prefetch allows and pointer arithmetic does not.
template <class T>
LF_INLINE void prefetch(const T* p, Index ahead) {
  const auto address = reinterpret_cast<std::uintptr_t>(p) + ahead * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

}  // namespace detail

// Reads n elements, and pads them with `fill` to a whole number of vectors. It prefetches the
// span that lies `ahead` elements on. Returns the smallest value, lane by lane, passing over NaN.
inline Vec load_span(const Matrix& from, Index row, Index col, Index n, Real fill, Real* to,
                     Index ahead = 0) {
  Vec low = {};
  detail::with_codec(from.dtype, [&](auto codec) {
    using Element = typename decltype(codec)::Element;
    const Element* source = static_cast<const Element*>(from.data) + row * from.stride + col;
    Real* const out = to;
    const Index count = n, distance = ahead;
    Vec smallest = {};
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      detail::prefetch(source + i, distance);
      const Vec v = codec.read(source + i, kLanes);
      smallest = min(v, smallest);
      store(out + i, v);
    }
    if (i < count) {
      const Vec v = codec.read(source + i, count - i);
      smallest = min(v, smallest);
      store(out + i, keep_first(v, count - i, fill));
    }
    low = smallest;
  });
  return low;
}

// Writes the first n elements of a padded array.
inline void store_span(const Matrix& to, Index row, Index col, Index n, const Real* from,
                       Index ahead = 0) {
  detail::with_codec(to.dtype, [&](auto codec) {
    using Element = typename decltype(codec)::Element;
    Element* out = static_cast<Element*>(to.data) + row * to.stride + col;
    const Real* const source = from;
    const Index count = n, distance = ahead;
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      detail::prefetch(out + i, distance);
      codec.write(out + i, kLanes, load(source + i));
    }
    if (i < count) codec.write(out + i, count - i, load(source + i));
  });
}

// The first element of a row.
inline Real load_one(const Matrix& from, Index row) {
  if (from.dtype == kRealDtype) return static_cast<const Real*>(from.data)[row * from.stride];
  Real lanes[kLanes] = {};
  load_span(from, row, 0, 1, 0, lanes);
  return lanes[0];
}

inline void store_one(const Matrix& to, Index row, Real value) {
  Real lanes[kLanes] = {value};
  store_span(to, row, 0, 1, lanes);
}

inline Real* reals(const Matrix& matrix) { return static_cast<Real*>(matrix.data); }

inline void zero(Real* values, Index count) {
  for (Index i = 0; i < count; ++i) values[i] = 0;
}

inline void copy(const Real* from, Index count, Real* __restrict to) {
  for (Index i = 0; i < count; ++i) to[i] = from[i];
}

}  // namespace lf::LF_TARGET
