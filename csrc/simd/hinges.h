// The multiclass hinges: a sum or a maximum of [1 + z_j − pivot]₊ over the classes j but the label.
// The pivot is the label's score, or for Lee-Lin-Wahba the mean of the unmasked scores, or of the
// finite ones if all are masked. It is kept as one of those scores, `top`, plus `mean`, so that
// equal huge scores are exact.
#pragma once

#include "simd/row_loss.h"

namespace lf::LF_TARGET {

class Hinge final : public RowLoss {
 public:
  explicit Hinge(const Call& call) : kind_(call.loss) { whole_rows = true; }

  void scan(RowState& state, const Span& span) const override {
    State& s = static_cast<State&>(state);
    Real* const z = span.z;
    s.top = s.own;
    if (kind_ == Loss::kLeeLinWahba) {
      if (!(s.own > kMasked)) s.top = largest(z, span.padded, kLowest);
      double sums[2];
      accumulate(span.padded, sums, [z, top = s.top, floor = left_out(s)](Index i, Vec* sum) {
        const Vec v = load(z + i);
        sum[0] += v <= floor ? Vec{} : v - top;
        sum[1] += v <= floor ? Vec{} : splat(1);
      });
      s.members = max(Real(sums[1]), Real(1));
      s.mean = sums[0] / s.members;
    }
    z[span.label] = -kInf;
    double sums[2];
    with_lead(s, [&](auto lead) LF_INLINE_LAMBDA {
      accumulate(span.padded, sums, [z, lead](Index i, Vec* sum) {
        const Vec margin = max(Vec{}, 1 + lead(load(z + i)));
        sum[0] += margin;
        sum[1] += margin > 0 ? splat(1) : Vec{};
      });
    });
    s.loss = sums[0];
    s.active = sums[1];
    if (kind_ == Loss::kCrammerSinger && s.active > 0) keep_worst(s, span);
  }

  Real finish(RowState& state, const Real*, Index) const override {
    return state.mass * (state.own == -kInf ? kInf : static_cast<State&>(state).loss);
  }

  void gradient(const RowState& state, const Span& span, Real scale, Real* out) const override {
    const State& s = static_cast<const State&>(state);
    // NaN in the row spreads to its gradient, and a masked label has none.
    const Real unit = s.own == -kInf ? 0 : s.loss == s.loss ? scale * s.mass : s.loss;
    const Real *const z = span.z, top = s.top, mean = s.mean, floor = left_out(s);
    const Index padded = span.padded;
    if (kind_ == Loss::kCrammerSinger) {
      for (Index i = 0; i < padded; i += kLanes) store(out + i, splat(0 * unit));
      if (s.active > 0) out[Index(s.worst)] = unit;
    } else if (kind_ == Loss::kWestonWatkins && 0 * unit == 0) {  // finite
      for (Index i = 0; i < padded; i += kLanes) {
        store(out + i, load(z + i) - top > -1 ? splat(unit) : Vec{});
      }
    } else {
      const Real shared = kind_ == Loss::kLeeLinWahba ? -unit * s.active / s.members : 0 * unit;
      for (Index i = 0; i < padded; i += kLanes) {
        const Vec v = load(z + i), direct = 1 + ((v - top) - mean) > 0 ? splat(unit) : Vec{};
        store(out + i, v <= floor ? direct : direct + shared);
      }
    }
    const Real share = kind_ != Loss::kLeeLinWahba ? 1 : s.own <= floor ? 0 : 1 / s.members;
    out[span.label] = -unit * s.active * share;
  }

  // The scan changes z only at the label, which the gradient does not read.
  Real with_gradient(RowState& state, const Span& span, Real scale, Real*) const override {
    scan(state, span);
    gradient(state, span, scale, span.z);
    return finish(state, nullptr, span.row);
  }

 private:
  struct State : RowState {
    Real mean, loss, active, members, worst;  // counts and indices are exact below 2^24
  };
  static_assert(sizeof(State) <= SavedLayout(0, 0, 0).state * sizeof(Real));

  // Calls body(lead), where lead(z) is z less the pivot.
  template <class Body>
  LF_INLINE void with_lead(const State& s, const Body& body) const {
    if (kind_ != Loss::kLeeLinWahba) return body([top = s.top](Vec v) { return v - top; });
    body([top = s.top, mean = s.mean](Vec v) { return (v - top) - mean; });
  }

  // Scores up to this stay out of the mean.
  static Real left_out(const State& s) { return s.top > kMasked ? kMasked : -kInf; }

  // The largest margin in place of their sum; the first class wins a tie.
  static void keep_worst(State& s, const Span& span) {
    const Real top = largest(span.z, span.padded, -kInf);
    const auto holds_top = [top](Vec v) { return any_greater(v == top ? splat(1) : Vec{}, Vec{}); };
    Index i = 0;
    while (i + kLanes < span.padded && !holds_top(load(span.z + i))) i += kLanes;
    while (i + 1 < span.padded && span.z[i] != top) ++i;
    s.worst = i;
    s.active = 1;
    if (s.loss == s.loss) s.loss = 1 + (top - s.top);
  }

  Loss kind_;
};

}  // namespace lf::LF_TARGET
