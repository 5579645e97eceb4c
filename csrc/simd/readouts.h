// What a prediction makes of a row of z: its probabilities, their logarithms, or its best class.
//
//     scan each span → merge the parts, in order → solve → write each span
#pragma once

#include "simd/canonical.h"
#include "simd/convert.h"
#include "simd/prefetch.h"

namespace lf::LF_TARGET {

// The n classes from `col` of a row's z, padded with −inf.
struct Scores {
  Real* z;
  Index row, col, n;

  Index padded() const { return round_up(n, kLanes); }
};

LF_INLINE bool any(Mask mask) { return any_greater(mask ? splat(1) : Vec{}, Vec{}); }

// Sets z to −inf at the classes that the call does not allow.
inline void rule_out(const Call& call, const Scores& scores) {
  const std::uint8_t* __restrict allowed =
      call.allowed + scores.row * call.allowed_stride + scores.col;
  Real* __restrict z = scores.z;
  for (Index i = 0, n = scores.n; i < n; ++i) {
    const Real value = z[i];
    z[i] = allowed[i] ? value : -kInf;
  }
}

// As torch.argmax: the first NaN, or else the first of the highest.
class BestClass {
 public:
  struct State {
    Real top;
    Index index;
  };
  static constexpr bool kWrites = false;

  explicit BestClass(const Call& call) : call_(call) {}

  int room_spans() const { return 0; }
  State start() const { return {-kInf, call_.allowed ? -1 : 0}; }

  // An allowed class beats all others, even if its z is −inf.
  void admit(const Scores& scores) const {
    if (!call_.allowed) return;
    for (Index i = 0; i < scores.n; i += kLanes) {
      store(scores.z + i, keep_first(max(splat(kLowest), load(scores.z + i)), scores.n - i, -kInf));
    }
    rule_out(call_, scores);
  }

  void scan(State& state, const Scores& scores, Real*, RowAhead, RowAhead) const {
    const Real* const z = scores.z;
    const Index padded = scores.padded();
    const Real top = largest(z, padded, -kInf);
    Mask unordered = {};
    for (Index i = 0; i < padded; i += kLanes) unordered |= load(z + i) != load(z + i);
    const bool has_nan = any(unordered);
    if (!has_nan && !(top > state.top)) return;
    Index at = 0;
    if (has_nan) {
      while (z[at] == z[at]) ++at;
    } else {
      while (!any(load(z + at) == top)) at += kLanes;
      while (z[at] != top) ++at;
    }
    merge(state, {z[at], scores.col + at});
  }

  void merge(State& state, const State& later) const {
    if (state.top == state.top && !(later.top <= state.top)) state = later;
  }

  void solve(State& state, Index row) const { call_.classes[row] = state.index; }

 private:
  const Call& call_;
};

// p = Σ_k factor_k e_k, with e_k = exp(s_k (z − top)). Softmax is the link of one term, s = 1.
class Probabilities {
 public:
  struct State {
    Real top, tau;
    Real terms[kMaxTerms];  // each Σ e_k, and once solved each factor
  };
  static constexpr bool kWrites = true;

  Probabilities(const Call& call, bool logarithms)
      : call_(call), link_(call), terms_(link_.terms()), logarithms_(logarithms) {}

  int room_spans() const { return terms_; }
  State start() const { return {kLowest, 0, {}}; }

  void admit(const Scores& scores) const {
    if (call_.allowed) rule_out(call_, scores);
  }

  // Leaves each term's e in `room`, a span apart. Meanwhile it prefetches a row of `in` and `out`.
  void scan(State& state, const Scores& scores, Real* room, RowAhead in, RowAhead out) const {
    const Real* const z = scores.z;
    const Index padded = scores.padded();
    raise(state, largest(z, padded, state.top));
    for (int k = 0; k < terms_; ++k) {
      const Decay decay(state.top, link_.rate(k));
      const RowAhead next = k == 0 ? out : in;
      double sum[1];
      decay.sum(z, padded, sum, [next, kept = room + k * padded](Index i, Vec e, Vec* total) {
        next.fetch(i);
        store(kept + i, e);
        total[0] += e;
      });
      state.terms[k] += sum[0];
    }
  }

  void merge(State& state, State later) const {
    raise(state, max(state.top, later.top));
    raise(later, state.top);
    for (int k = 0; k < terms_; ++k) state.terms[k] += later.terms[k];
  }

  void solve(State& state, Index) const {
    Real logs[kMaxTerms] = {}, shares[kMaxTerms] = {1};
    if (call_.link) {
      for (int k = 0; k < terms_; ++k) logs[k] = link_.log_weight(k) + log(state.terms[k]);
      state.tau = link_.root(logs, shares);
    } else if (logarithms_) {
      state.tau = state.terms[0] > 0 ? log(state.terms[0]) : kInf - kInf;
    }
    for (int k = 0; k < terms_; ++k) state.terms[k] = shares[k] / state.terms[k];
  }

  // `scanned` says that `room` holds this span's e, under the row's final top.
  void write(const State& state, const Scores& scores, Real* room, bool scanned) const {
    const Real *const z = scores.z, top = state.top, tau = state.tau;
    if (logarithms_ && !call_.link) {
      return emit(scores, [=](Index i) { return (load(z + i) - top) - tau; });
    }
    if (State again = state; !scanned) scan(again, scores, room, {}, {});
    const Index padded = scores.padded();
    const Real first = state.terms[0];
    if (!call_.link) return emit(scores, [=](Index i) { return first * load(room + i); });
    const auto p = [=, terms = terms_](Index i) {
      Vec sum = first * load(room + i);
      for (int k = 1; k < terms; ++k) sum += state.terms[k] * load(room + k * padded + i);
      return sum;
    };
    if (!logarithms_ && tau == tau) return emit(scores, p);
    // Under a link a masked class has probability 0 even in a row of NaN.
    for (Index i = 0; i < padded; i += kLanes) {
      const Mask open = load(z + i) != -kInf;
      Vec value = p(i);
      if (logarithms_)
        value = any(open & (value < kTiny)) ? log_phi(state, load(z + i)) : log(value);
      store(room + i, open ? value : splat(logarithms_ ? -kInf : 0));
    }
    store_span(call_.result, scores.row, scores.col, scores.n, room);
  }

 private:
  // No term that underflowed would have shown in a probability above this.
  static constexpr Real kTiny = std::numeric_limits<Real>::min() / (kEpsilon / 16);

  void raise(State& state, Real top) const {
    for (int k = 0; k < terms_; ++k) {
      if (state.terms[k] != 0) state.terms[k] *= exp(link_.rate(k) * (state.top - top));
    }
    state.top = top;
  }

  // log p, from the terms relative to the largest.
  Vec log_phi(const State& state, Vec z) const {
    const Vec t = (z - state.top) - state.tau;
    const auto exponent = [&](int k) { return link_.log_weight(k) + link_.rate(k) * t; };
    Vec high = splat(kLowest), sum = {};
    for (int k = 0; k < terms_; ++k) high = max(high, exponent(k));
    for (int k = 0; k < terms_; ++k) sum += exp(exponent(k) - high);
    return high + log(sum);
  }

  // Writes value(offset in the span) for each vector of the span.
  template <class Value>
  void emit(const Scores& scores, Value value) const {
    const Matrix& to = call_.result;
    detail::with_codec(to.dtype, [&](auto codec) {
      using Element = typename decltype(codec)::Element;
      Element* const out = static_cast<Element*>(to.data) + scores.row * to.stride + scores.col;
      const Value own = value;
      const Index n = scores.n;
      Index i = 0;
      for (; i + kLanes <= n; i += kLanes) codec.write(out + i, kLanes, own(i));
      if (i < n) codec.write(out + i, n - i, own(i));
    });
  }

  const Call& call_;
  const Canonical link_;
  const int terms_;
  const bool logarithms_;
};

}  // namespace lf::LF_TARGET
