// Vector exp, log and their relatives. Errors are relative, in units of the type's epsilon, and
// tests/cpu/test_cpu_kernels.py holds each function to its figure. All carry NaN through.
#pragma once

#include "simd/vec.h"

namespace lf::LF_TARGET {

LF_INLINE Real exp(Real x) { return kSingle ? __builtin_expf(x) : __builtin_exp(x); }
LF_INLINE Real log(Real x) { return kSingle ? __builtin_logf(x) : __builtin_log(x); }

namespace detail {

constexpr int kMantissa = kSingle ? 23 : 52;
constexpr int kBias = kSingle ? 127 : 1023;
// ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
constexpr Real kLn2High = kSingle ? 0.693359375 : 0.6931471803691238;
constexpr Real kLn2Low = kSingle ? -2.1219444005469057e-4 : 1.9082149292705877e-10;
// Adding this to a small number leaves its nearest integer in the low bits.
constexpr Real kRounder = Real(1.5) * (Word{1} << kMantissa);

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

// In float, two terms shorter than Taylor's: fitted for the least relative error, 1.05e-7.
constexpr double kFitted[] = {1, 1, 0.499992311, 0.166671142, 0.0418901592, 0.00831252709};

// The series of 2^f, for |f| ≤ ½.
constexpr struct PowersOfTwo {
  Real at[14] = {};
  constexpr PowersOfTwo() {
    long double power = 1;
    for (int k = 0; k < (kSingle ? 6 : 14); ++k, power *= 0.693147180559945309417L) {
      at[k] = power * (kSingle ? kFitted[k] : inverse_factorial(k));
    }
  }
} kPowersOfTwo;

// exp(x) = scale · (1 + r · series), with |r| ≤ ln 2 / 2.
struct Reduced {
  Vec scale, r, series;
};

template <int kTerm, int kLast>
LF_INLINE Vec exp_series(Vec r) {
  constexpr Real kCoefficient = inverse_factorial(kTerm);
  if constexpr (kTerm == kLast) {
    return splat(kCoefficient);
  } else {
    return exp_series<kTerm + 1, kLast>(r) * r + kCoefficient;
  }
}

LF_INLINE Reduced reduce(Vec x) {
  // At this floor the biased exponent is 0, so the scale is exactly 0.
  x = max(splat(kSingle ? -88 : -709), x);
  const Vec biased = x * Real(1.4426950408889634) + (kRounder + kBias);
  const Vec n = biased - (kRounder + kBias);
  const Vec r = (x - n * kLn2High) - n * kLn2Low;
  return {Vec(Bits(biased) << kMantissa), r, exp_series<1, kSingle ? 7 : 13>(r)};
}

}  // namespace detail

// For x up to 88 (709 in float64), error 2. Results that would be subnormal may be 0.
LF_INLINE Vec exp(Vec x) {
  const auto [scale, r, series] = detail::reduce(x);
  if constexpr (!kSingle) return scale * (series * r + 1);
  Vec fitted = splat(detail::kFitted[5]);
  LF_UNROLL for (int k = 4; k >= 0; --k)
    fitted = fitted * r + Real(detail::kFitted[k]);
  return scale * fitted;
}

// exp(x) at x = rate · (z − top) ≤ 0, which is most of a loss's work. Its error is 3 + |x| / 2, or
// 3 + |x| without fused multiply-adds. An exp is a chain of 45 cycles, and the processor does not
// look far enough ahead to overlap many, so this takes several vectors in step.
class Decay {
 public:
  explicit Decay(Real top, Real rate = 1)
      : top_(top),
        factor_(-max(kLowest, Real(-1.4426950408889634 * rate))),
        floor_(max(kLowest, -detail::kBias / factor_)) {}

  // z − top, or the finite value below which the result is 0 anyway.
  LF_INLINE Vec gap(Vec z) const { return max(splat(floor_), z - top_); }

  // Calls body(offset, e) for each vector of a span, which the body may overwrite.
  template <class Body>
  LF_INLINE void each(const Real* z, Index padded, Body body) const {
    const Decay own = *this;  // which no store can alias
    each_group<kGroup>(0, padded, [&](Index i, auto count) LF_INLINE_LAMBDA {
      own.group<decltype(count)::value>(z, i, body);
    });
  }

  // The same with body(offset, e, sums), as in `accumulate`.
  template <int kSums, class Body>
  LF_INLINE void sum(const Real* z, Index padded, double (&totals)[kSums], Body body) const {
    const Decay own = *this;
    accumulate_groups<kGroup>(padded, totals, [&](Index i, Vec* sums, auto count) LF_INLINE_LAMBDA {
      Vec part[kSums];
      for (Vec& each : part) each = -Vec{};  // adding to −0 takes no instruction
      own.group<decltype(count)::value>(
          z, i, [&](Index at, Vec e) LF_INLINE_LAMBDA { body(at, e, part); });
      for (int k = 0; k < kSums; ++k) sums[k] += part[k];
    });
  }

 private:
  static constexpr int kGroup = kRegisters / 4;

  template <int kCount, class Body>
  LF_INLINE void group(const Real* z, Index i, const Body& body) const {
    using namespace detail;
    constexpr int kDegree = kSingle ? 5 : 13;
    Vec t[kCount], biased[kCount], series[kCount];
    LF_UNROLL for (int j = 0; j < kCount; ++j)
      t[j] = gap(load(z + i + j * kLanes));
    LF_UNROLL for (int j = 0; j < kCount; ++j)
      biased[j] = in_register(multiply_add(t[j], factor_, splat(kRounder + kBias)));
    LF_UNROLL for (int j = 0; j < kCount; ++j) {
      t[j] = in_register(multiply_add(t[j], factor_, (kRounder + kBias) - biased[j]));
      series[j] = splat(kPowersOfTwo.at[kDegree]);
    }
    LF_UNROLL for (int k = kDegree - 1; k >= 0; --k) {
      LF_UNROLL for (int j = 0; j < kCount; ++j)
        series[j] = in_register(series[j] * t[j] + kPowersOfTwo.at[k]);
    }
    LF_UNROLL for (int j = 0; j < kCount; ++j)
      body(i + j * kLanes, series[j] * Vec(Bits(biased[j]) << kMantissa));
  }

  Real top_, factor_, floor_;
};

// exp(x) − 1 over the same range, error 3.
LF_INLINE Vec expm1(Vec x) {
  const auto [scale, r, series] = detail::reduce(x);
  return scale * (series * r) + (scale - 1);
}

// For positive, normal, finite x, error 2.
LF_INLINE Vec log(Vec x) {
  using namespace detail;
  // x = 2^n · m with m in [√½, √2), and log m = 2 atanh((m − 1) / (m + 1)).
  const Bits low = Bits(splat(0.7071067811865476)), one = Bits(splat(1));
  const Bits shifted = Bits(x) + (one - low);
  const Vec m = Vec((shifted & ((Word{1} << kMantissa) - 1)) + low);
  const Vec n = Vec((shifted >> kMantissa) + Bits(splat(kRounder))) - (kRounder + kBias);
  const Vec s = (m - 1) / (m + 1), square = s * s;
  Vec series = {};
  LF_UNROLL for (int k = kSingle ? 4 : 10; k > 0; --k) {
    series = (series + Real(2.0 / (2 * k + 1))) * square;
  }
  return n * kLn2High + ((s + s) + (s * series + n * kLn2Low)) + (x - x);
}

// log(1 + x) for finite x > −1, error 3.
LF_INLINE Vec log1p(Vec x) {
  const Vec u = 1 + x;
  return log(u) + (x - (u - 1)) / u;
}

// For every x, error 3.
LF_INLINE Vec tanh(Vec x) {
  const Vec e = expm1(-2 * abs(x)), magnitude = -e / (2 + e);
  return x < 0 ? -magnitude : magnitude;
}

// For every finite t, error 3 each.
struct Activation {
  Vec softplus, sigmoid, slope;  // the last is the sigmoid's derivative
};

LF_INLINE Activation activate(Vec t) {
  const Vec e = exp(-abs(t)), inverse = 1 / (1 + e);
  return {max(Vec{}, t) + log1p(e), t < 0 ? e * inverse : inverse, e * inverse * inverse};
}

}  // namespace lf::LF_TARGET
