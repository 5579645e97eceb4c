// The multiclass hinges: a sum or a maximum of [1 + z_j − pivot]₊ over the classes j but the label.
// The pivot is the label's score, or for Lee-Lin-Wahba the mean of the unmasked scores.
#pragma once

#include "simd/row_loss.h"

namespace lf::LF_TARGET {

class Hinge final : public RowLoss {
 public:
  explicit Hinge(const Call& call) : kind_(call.loss) { whole_rows = true; }

  void scan(RowState& state, const Span& span) const override {
    State& s = static_cast<State&>(state);
    Real* const z = span.z;
    s.pivot = s.own;
    if (kind_ == Loss::kLeeLinWahba) {
      double sums[2];
      accumulate(span.padded, sums, [z](Index i, Vec* sum) {
        const Vec v = load(z + i);
        sum[0] += v == -kInf ? Vec{} : v;
        sum[1] += v == -kInf ? Vec{} : splat(1);
      });
      s.pivot = sums[0] / sums[1];
      s.unmasked = sums[1];
    }
    z[span.label] = -kInf;
    double sums[2];
    accumulate(span.padded, sums, [z, pivot = s.pivot](Index i, Vec* sum) {
      const Vec margin = max(Vec{}, 1 + (load(z + i) - pivot));
      sum[0] += margin;
      sum[1] += margin > 0 ? splat(1) : Vec{};
    });
    s.loss = sums[0];
    s.active = sums[1];
    if (kind_ == Loss::kCrammerSinger && s.active > 0) keep_worst(s, span);
  }

  Real finish(RowState& state, const Real*) const override {
    return state.mass * (state.own == -kInf ? kInf : static_cast<State&>(state).loss);
  }

  void gradient(const RowState& state, const Span& span, Real scale, Real* out) const override {
    const State& s = static_cast<const State&>(state);
    // NaN in the row spreads to its gradient, and a masked label has none.
    const Real unit = s.own == -kInf ? 0 : s.loss == s.loss ? scale * s.mass : s.loss;
    const Real *const z = span.z, pivot = s.pivot;
    const Index padded = span.padded;
    if (kind_ == Loss::kCrammerSinger) {
      for (Index i = 0; i < padded; i += kLanes) store(out + i, splat(0 * unit));
      if (s.active > 0) out[Index(s.worst)] = unit;
    } else {
      const Real shared = kind_ == Loss::kLeeLinWahba ? -unit * s.active / s.unmasked : 0 * unit;
      for (Index i = 0; i < padded; i += kLanes) {
        const Vec v = load(z + i), dz = 1 + (v - pivot) > 0 ? splat(unit + shared) : splat(shared);
        store(out + i, v == -kInf ? Vec{} : dz);
      }
    }
    out[span.label] = -unit * s.active / (kind_ == Loss::kLeeLinWahba ? s.unmasked : 1);
  }

 private:
  struct State : RowState {
    Real pivot, loss, active, unmasked, worst;  // counts and indices are exact below 2^24
  };
  static_assert(sizeof(State) <= SavedLayout(0, 0, 0).state * sizeof(Real));

  // The largest margin in place of their sum; the first class wins a tie.
  static void keep_worst(State& s, const Span& span) {
    const Real top = largest(span.z, span.padded, -kInf);
    const auto holds_top = [top](Vec v) { return any_greater(v == top ? splat(1) : Vec{}, Vec{}); };
    Index i = 0;
    while (i + kLanes < span.padded && !holds_top(load(span.z + i))) i += kLanes;
    while (i + 1 < span.padded && span.z[i] != top) ++i;
    s.worst = i;
    s.active = 1;
    if (s.loss == s.loss) s.loss = 1 + (top - s.pivot);
  }

  Loss kind_;
};

}  // namespace lf::LF_TARGET
