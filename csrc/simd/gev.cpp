// The GEV loss, element by element; legendretron_fast/reference/gev.py has the mathematics.
// Threads take runs of the flattened scores, and their sums are added in a fixed order.
#include "runtime.h"
#include "simd/convert.h"
#include "simd/math.h"

namespace lf::LF_TARGET {
namespace {

constexpr int kSeriesTerms = kSingle ? 12 : 21;
constexpr int kFractionDepth = kSingle ? 16 : 64;
constexpr Real kSwitch = 1.5;                       // of t, from the series to the fraction
constexpr Real kLargestLogT = kSingle ? 4.5 : 6.6;  // exp(−t) is 0 from here on
constexpr Index kRun = 1024;

class Gev {
 public:
  explicit Gev(double xi) : xi_(xi), inverse_xi_(1 / xi), gumbel_(__builtin_fabs(xi) < 1e-18) {
    // c = L1 − L0 at s = 0, where t = 1. The closed form with Γ cancels near ξ = 0.
    double sum = 0, term = -1, r = 1 + 2 * 150 + 1 + xi;
    for (int n = 1; n <= 25; ++n) {
      term /= -n;
      sum += term / (n - xi);
      if (n <= kSeriesTerms) series_[n - 1] = term / (n - xi);
    }
    for (int n = 150; n > 0; --n) r = 2 * n + xi - n * (n + xi) / r;
    c_ = sum - __builtin_exp(-1.0) / r;
    for (int n = 0; n <= kFractionDepth; ++n) {
      offset_[n] = (2 * n + 1 + xi) * kShrink;
      numerator_[n] = (n + 1) * (n + 1 + xi) * kShrink * kShrink;
    }
  }

  struct Losses {
    Vec negative, positive;
  };

  // t = (1 + ξ s)^(−1/ξ), continued outside the support by 0 or a value at which exp(−t) is 0.
  LF_INLINE Vec tail(Vec s) const {
    if (gumbel_) return exp(min(splat(kLargestLogT), -s));
    const Vec x = min(splat(-kLowest), xi_ * s);
    const Vec log_t = x <= -1 ? splat(xi_ > 0 ? kLargestLogT : -kInf) : log1p(x) * -inverse_xi_;
    return exp(min(splat(kLargestLogT), log_t));
  }

  LF_INLINE Losses losses(Vec s) const {
    const Vec t = tail(s), u = gumbel_ ? splat(1) : min(splat(-kLowest), max(Vec{}, 1 + xi_ * s));
    Vec series = {};
    LF_UNROLL for (int n = kSeriesTerms - 1; n >= 0; --n)
      series = (series + series_[n]) * t;
    // The continued fraction as a ratio p / q, which takes one division in place of one a level.
    const Vec scaled = t * kShrink;
    Vec p = scaled + offset_[kFractionDepth], q = splat(1);
    LF_UNROLL for (int n = kFractionDepth - 1; n >= 0; --n) {
      const Vec next = (scaled + offset_[n]) * p - numerator_[n] * q;
      q = p;
      p = next;
    }
    const Vec l1 = u * series, l0 = u * (exp(-t) * (kShrink * q / p)), gap = s - c_;
    return {t <= kSwitch ? max(Vec{}, l1 + gap) : l0, t <= kSwitch ? l1 : max(Vec{}, l0 - gap)};
  }

  // The losses at the score where F = positive / (positive + negative), from which a soft label's
  // loss is measured. That ratio would round to 1 too soon, so t = −log F comes from the odds.
  Losses floor(Vec positive, Vec negative) const {
    const Vec odds = ((positive > 0) & (negative > 0)) ? negative / positive : splat(1);
    const Vec log_t = log(log1p(min(splat(-kLowest), odds)));
    const Losses at = losses(gumbel_ ? -log_t : expm1(min(splat(80), -xi_ * log_t)) * inverse_xi_);
    const Real low = xi_ > 0 ? c_ + inverse_xi_ : kInf, high = xi_ < 0 ? -inverse_xi_ - c_ : kInf;
    return {positive <= 0   ? Vec{}
            : negative <= 0 ? splat(high)
                            : at.negative,
            negative <= 0   ? Vec{}
            : positive <= 0 ? splat(low)
                            : at.positive};
  }

 private:
  static constexpr Real kShrink = 1.0 / 16;  // keeps p and q from overflowing

  Real xi_, inverse_xi_, c_;
  bool gumbel_;
  Real series_[kSeriesTerms], offset_[kFractionDepth + 1], numerator_[kFractionDepth + 1];
};

// Weights repeat along the flattened scores; absent ones are 1.
void load_cycle(const Matrix& weight, Index start, Index n, Real* to) {
  const Index period = weight.cols;
  Index done = least(n, period - start % period);
  load_span(weight, 0, start % period, done, 0, to);
  if (done < n) load_span(weight, 0, 0, least(n - done, period), 0, to + done);
  for (Index i = done + period; i < n; ++i) to[i] = to[i - period];
}

struct Run {
  Run() {
    for (Index i = 0; i < kRun + kLanes; ++i) weight[i] = pos_weight[i] = 1;
  }

  void load(const Call& call, Index start, Index n) {
    load_span(call.input, 0, start, n, 0, s, kRun);
    load_span(call.target, 0, start, n, 0, y, kRun);
    if (call.weight) load_cycle(call.weight, start, n, weight);
    if (call.pos_weight) load_cycle(call.pos_weight, start, n, pos_weight);
  }

  Real s[kRun], y[kRun], weight[kRun + kLanes], pos_weight[kRun + kLanes], out[kRun];
};

LF_INLINE Vec times(Vec mass, Vec loss) { return mass == 0 ? Vec{} : mass * loss; }

double forward(const Call& call, const Gev& gev, Run& run, Index start, Index n) {
  for (Index i = 0; i < n; i += kLanes) {
    const Vec y = load(run.y + i), positive = load(run.pos_weight + i) * y, negative = 1 - y;
    Gev::Losses l = gev.losses(load(run.s + i));
    if (any_greater(positive * negative, Vec{})) {
      const Gev::Losses floor = gev.floor(positive, negative);
      l = {l.negative - floor.negative, l.positive - floor.positive};
    }
    const Vec loss = times(positive, l.positive) + times(negative, l.negative);
    store(run.out + i, load(run.weight + i) * loss);
  }
  if (call.reduction == Reduction::kNone) store_span(call.result, 0, start, n, run.out, kRun);
  Vec sum = {};
  for (Index i = 0; i < n; i += kLanes) sum += keep_first(load(run.out + i), n - i, 0);
  return sum_lanes(sum);
}

void backward(const Call& call, const Gev& gev, Run& run, Index start, Index n) {
  Real scale[kRun];
  if (call.reduction == Reduction::kNone) {
    load_span(call.grad, 0, start, n, 0, scale, kRun);
  } else {
    const Real count = call.reduction == Reduction::kMean ? call.input.cols : 1;
    const Vec upstream = splat(load_one(call.grad, 0) / count);
    for (Index i = 0; i < n; i += kLanes) store(scale + i, upstream);
  }
  if (call.d_input) {
    for (Index i = 0; i < n; i += kLanes) {
      const Vec y = load(run.y + i), t = gev.tail(load(run.s + i));
      // F and 1 − F are each formed directly, so both tails keep their digits.
      const Vec slope = (1 - y) * exp(-t) + load(run.pos_weight + i) * y * expm1(-t);
      store(run.out + i, load(scale + i) * load(run.weight + i) * slope);
    }
    store_span(call.d_input, 0, start, n, run.out, kRun);
  }
  if (call.d_target) {
    for (Index i = 0; i < n; i += kLanes) {
      const Vec y = load(run.y + i), w = load(run.pos_weight + i);
      const Gev::Losses l = gev.losses(load(run.s + i)), floor = gev.floor(w * y, 1 - y);
      const Vec slope = times(w, l.positive - floor.positive) - (l.negative - floor.negative);
      store(run.out + i, load(scale + i) * load(run.weight + i) * slope);
    }
    store_span(call.d_target, 0, start, n, run.out, kRun);
  }
}

}  // namespace

void run_gev(Operation operation, const Call& call) {
  const Gev gev(call.xi);
  const Index size = call.input.cols;
  const int parts = size < 4 * kRun ? 1 : call.threads;
  const Buffer<double> sums(parts);
  parallel(parts, call.threads, [&](int part) {
    Run run;
    double sum = 0;
    const Range range = piece(size, kRun, part, parts);
    for (Index start = range.begin; start < range.end; start += kRun) {
      const Index n = least(kRun, range.end - start);
      run.load(call, start, n);
      if (operation == Operation::kGevForward) {
        sum += forward(call, gev, run, start, n);
      } else {
        backward(call, gev, run, start, n);
      }
    }
    sums[part] = sum;
  });
  if (operation != Operation::kGevForward || call.reduction == Reduction::kNone) return;
  for (int part = 1; part < parts; ++part) sums[0] += sums[part];
  store_one(call.result, 0, call.reduction == Reduction::kMean ? sums[0] / size : sums[0]);
}

}  // namespace lf::LF_TARGET
